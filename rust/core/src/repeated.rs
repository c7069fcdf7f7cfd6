//! Repeated augmentation: each position of another order, several times in a row.

use std::sync::Arc;

use crate::error::{MAX_LEN, check_range, reserve};
use crate::{Order, Poll, Result};

/// Position p holds the inner order's position p / `repeats`.
pub struct Repeated {
    inner: Arc<dyn Order>,
    repeats: u64,
    size: u64,
}

impl Repeated {
    /// A `size` below that of all the copies cuts the epoch short.
    pub fn new(inner: Arc<dyn Order>, repeats: u64, size: u64) -> Result<Self> {
        check_range("repeats", repeats, 1, MAX_LEN)?;
        check_range("epoch_size", size, 0, inner.size().saturating_mul(repeats).min(MAX_LEN))?;
        Ok(Self { inner, repeats, size })
    }

    fn to_inner(&self, positions: &mut [u64]) {
        positions.iter_mut().for_each(|position| *position /= self.repeats);
    }
}

impl Order for Repeated {
    fn size(&self) -> u64 {
        self.size
    }

    fn map(&self, positions: &mut [u64]) -> Result<()> {
        self.to_inner(positions);
        self.inner.map(positions)
    }

    fn has_laps(&self) -> bool {
        self.inner.has_laps()
    }

    fn map_laps(&self, positions: &mut [u64]) -> Result<()> {
        self.to_inner(positions);
        self.inner.map_laps(positions)
    }

    fn positions_of(&self, index: u64, poll: Poll) -> Result<Vec<u64>> {
        let originals = self.inner.positions_of(index, poll)?;
        let start = |original: u64| original.saturating_mul(self.repeats).min(self.size);
        let copies = originals.iter().map(|&original| start(original)..start(original + 1));
        let mut positions = reserve(copies.clone().map(|run| run.end - run.start).sum())?;
        positions.extend(copies.flatten());
        Ok(positions)
    }

    fn chunk_len(&self) -> usize {
        self.inner.chunk_len()
    }
}
