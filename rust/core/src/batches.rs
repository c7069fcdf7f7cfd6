//! What every way of packing a window of an order into batches has in common.

use crate::backend::prefetch;
use crate::error::{check_bound, check_range};
use crate::{Poll, Result};

/// One window's samples, in the order's sequence.
#[derive(Clone, Copy)]
pub struct Samples<'a> {
    pub(crate) indices: &'a [u64],
    /// What the packer knows of each: its length, or its group's label.
    pub(crate) values: &'a [i64],
}

impl<'a> Samples<'a> {
    pub fn new(indices: &'a [u64], values: &'a [i64]) -> Result<Self> {
        let len = indices.len() as u64;
        check_range("a window's samples", len, 0, u32::MAX.into())?;
        check_range("the count of values", values.len() as u64, len, len)?;
        Ok(Self { indices, values })
    }

    /// Batches from lists of slots in this window.
    pub(crate) fn batches(self, lists: impl Iterator<Item: Iterator<Item = usize>>) -> Batches {
        let mut indices = Vec::with_capacity(self.indices.len());
        let mut bounds = vec![0];
        for slots in lists {
            indices.extend(slots.map(|slot| self.indices[slot]));
            bounds.push(indices.len() as u64);
        }
        Batches { indices, bounds }
    }
}

/// Batch b is `indices[bounds[b]..bounds[b + 1]]`.
pub struct Batches {
    pub indices: Vec<u64>,
    pub bounds: Vec<u64>,
}

/// Turns windows into batches, each window on its own, so that none depends on the ranks.
pub trait Packer: Send + Sync {
    /// Samples in a window.
    fn window_len(&self) -> u64;

    fn pack(&self, samples: Samples, seed: u64, epoch: u64, window: u64) -> Result<Batches>;

    /// How many batches [`Packer::pack`] makes, in much less time. A rank of a large job passes
    /// over most windows without taking a batch.
    fn count(&self, samples: Samples) -> Result<u64>;
}

/// Enough loads in flight to cover a trip to memory.
const PREFETCH_AHEAD: usize = 64;

/// Writes the value at each index.
pub fn gather<T: Copy + Into<i64>>(
    values: &[T],
    indices: &[u64],
    out: &mut [i64],
    poll: Poll,
) -> Result<()> {
    let mut later = indices.get(PREFETCH_AHEAD..).unwrap_or_default().iter();
    // Few between polls, since each read of a memory map may go to the disk.
    for (indices, out) in indices.chunks(2048).zip(out.chunks_mut(2048)) {
        for (&index, value) in indices.iter().zip(out) {
            if let Some(&later) = later.next() {
                prefetch(values.as_ptr().wrapping_add(later as usize));
            }
            check_bound("index", index, values.len() as u64)?;
            *value = values[index as usize].into();
        }
        poll()?;
    }
    Ok(())
}
