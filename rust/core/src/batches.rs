//! What every way of packing a window of an order into batches has in common.

use std::ops::Range;
use std::panic::resume_unwind;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;

use crate::backend::prefetch;
use crate::error::{check_bound, check_range};
use crate::{Error, Order, Poll, Progression, Result, fill};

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

/// Fewer samples than this do not repay the start of a thread.
const SAMPLES_A_THREAD: u64 = 1 << 16;

/// Each of some windows with its count of batches, in any order, given every sample's value. A
/// window that fails is left out, since its error is due only if the run gets there.
pub fn count_windows<T: Copy + Into<i64> + Sync>(
    packer: &dyn Packer,
    order: &dyn Order,
    values: &[T],
    windows: Range<u64>,
    threads: usize,
    poll: Poll,
) -> Result<Vec<(u64, u64)>> {
    let (len, size) = (packer.window_len(), order.size());
    check_range("the windows", windows.end, windows.start, size.div_ceil(len))?;
    let (next, is_over) = (AtomicU64::new(windows.start), AtomicBool::new(false));
    let count = |poll: Poll| {
        let (mut indices, mut own, mut counts) = (Vec::new(), Vec::new(), Vec::new());
        while let Some(window) = Some(next.fetch_add(1, Relaxed)).filter(|&at| at < windows.end) {
            let positions = Progression { start: window * len, step: 1 };
            indices.resize(len.min(size - positions.start) as usize, 0);
            own.resize(indices.len(), 0);
            let count = fill(order, &positions, &mut indices, 1, poll)
                .and_then(|()| gather(values, &indices, &mut own, poll))
                .and_then(|()| packer.count(Samples::new(&indices, &own)?));
            match count {
                Err(Error::Interrupted) => return Err(Error::Interrupted),
                count => counts.extend(count.map(|count| (window, count))),
            }
        }
        Ok(counts)
    };
    let enough = ((windows.end - windows.start) * len / SAMPLES_A_THREAD) as usize;
    thread::scope(|scope| {
        let help =
            || count(&mut || if is_over.load(Relaxed) { Err(Error::Interrupted) } else { Ok(()) });
        let start = |_| thread::Builder::new().spawn_scoped(scope, help);
        let helpers: Vec<_> = (1..threads.min(enough)).flat_map(start).collect();
        let mut counts = count(poll).inspect_err(|_| is_over.store(true, Relaxed))?;
        for helper in helpers {
            counts.extend(helper.join().unwrap_or_else(|panic| resume_unwind(panic))?);
        }
        Ok(counts)
    })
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
