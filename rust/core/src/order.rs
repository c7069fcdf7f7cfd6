//! What every kind of order has in common.

use std::ops::Range;

use crate::error::{MAX_LEN, check_bound, check_range, reserve};
use crate::{Error, Poll, Result};

/// One epoch's global order: a pure function from position to dataset index.
pub trait Order: Send + Sync {
    /// How many positions there are.
    fn size(&self) -> u64;

    /// Replaces each position by the index there.
    ///
    /// Positions must be below [`Order::size`], or this may panic or never return.
    /// [`crate::fill`] and [`crate::index_at`] are the checked ways in.
    /// It fails only where it has to build another order on the way.
    fn map(&self, positions: &mut [u64]) -> Result<()>;

    /// Whether the order reads sources in laps that are not its epochs.
    fn has_laps(&self) -> bool {
        false
    }

    /// If [`Order::has_laps`], replaces each position by the lap of the innermost source there.
    fn map_laps(&self, _positions: &mut [u64]) -> Result<()> {
        Ok(())
    }

    /// Every position that holds `index`, ascending.
    fn positions_of(&self, index: u64, poll: Poll) -> Result<Vec<u64>>;

    /// How many positions [`Order::map`] works best on. The default stays in the L1 cache.
    fn chunk_len(&self) -> usize {
        2048
    }
}

/// The order that does not shuffle.
pub struct Sequential(u64);

impl Sequential {
    pub fn new(size: u64) -> Result<Self> {
        check_range("n", size, 0, MAX_LEN)?;
        Ok(Self(size))
    }
}

impl Order for Sequential {
    fn size(&self) -> u64 {
        self.0
    }

    fn map(&self, _: &mut [u64]) -> Result<()> {
        Ok(())
    }

    fn positions_of(&self, index: u64, _: Poll) -> Result<Vec<u64>> {
        Ok(Vec::from_iter((index < self.0).then_some(index)))
    }
}

/// Replaces each position in `values` by its lap, in an order that [`Order::has_laps`].
pub fn replace_by_laps(order: &dyn Order, values: &mut [u64], poll: Poll) -> Result<()> {
    values.iter().try_for_each(|&position| check_bound("position", position, order.size()))?;
    values.chunks_mut(order.chunk_len()).try_for_each(|chunk| {
        order.map_laps(chunk)?;
        poll()
    })
}

/// Where each of several parts starts when they are laid end to end, then their total.
pub(crate) fn offsets(name: &str, sizes: &[u64]) -> Result<Vec<u64>> {
    let mut offsets = reserve(sizes.len() as u64 + 1)?;
    let mut total = 0u64;
    for (at, &size) in sizes.iter().enumerate() {
        offsets.push(total);
        total = total.saturating_add(size);
        if total > MAX_LEN {
            let message = format!("{name}[{at}] = {size} takes the total past 2**63 - 1");
            return Err(Error::Invalid(message));
        }
    }
    offsets.push(total);
    Ok(offsets)
}

/// The last range that starts at or before `at`. `starts` ascends from 0.
pub(crate) fn range_at(starts: &[u64], at: u64) -> usize {
    starts.partition_point(|&start| start <= at) - 1
}

/// Cuts `values` into runs that lie in one range each, so that a run can be mapped as a vector.
///
/// `find` gives a value's range and that range's span. `visit` gets the range, and the run with its
/// values made relative to the span's start.
pub(crate) fn for_each_run<Part>(
    mut values: &mut [u64],
    find: impl Fn(u64) -> (Part, Range<u64>),
    mut visit: impl FnMut(Part, &mut [u64]) -> Result<()>,
) -> Result<()> {
    while let Some(&first) = values.first() {
        let (range, span) = find(first);
        let (run, rest) = values.split_at_mut(run_len(values, &span));
        run.iter_mut().for_each(|value| *value -= span.start);
        visit(range, run)?;
        values = rest;
    }
    Ok(())
}

/// How many of the leading values lie in `span`. Values must be below 2**63.
fn run_len(values: &[u64], span: &Range<u64>) -> usize {
    const BLOCK: usize = 16;
    // Sign bits, because they vectorise on every CPU and comparisons of 64 bits do not.
    let signs = |value: &u64| value.wrapping_sub(span.start) | (span.end - 1).wrapping_sub(*value);
    let is_inside = |block: &&[u64]| block.iter().map(signs).fold(0, |a, b| a | b) >> 63 == 0;
    let skipped = BLOCK * values.chunks_exact(BLOCK).take_while(is_inside).count();
    skipped + values[skipped..].iter().take_while(|value| span.contains(value)).count()
}

/// [`Order::positions_of`] for orders that have no inverse: one pass over the epoch.
pub(crate) fn scan_for(order: &impl Order, index: u64, poll: Poll) -> Result<Vec<u64>> {
    let (mut found, mut chunk) = (Vec::new(), Vec::new());
    for first in (0..order.size()).step_by(order.chunk_len()) {
        chunk.clear();
        chunk.extend((first..order.size()).take(order.chunk_len()));
        order.map(&mut chunk)?;
        found.try_reserve(chunk.len()).map_err(|_| Error::OutOfMemory(found.len() as u64))?;
        found.extend(
            (first..).zip(&chunk).filter(|&(_, &at)| at == index).map(|(position, _)| position),
        );
        poll()?;
    }
    Ok(found)
}

/// A stable counting sort: the slots of `labels` by label, and where each label's slots end.
pub(crate) fn group_by(labels: Vec<usize>, groups: usize) -> (Vec<usize>, Vec<usize>) {
    let mut next = vec![0; groups];
    labels.iter().for_each(|&label| next[label] += 1);
    next.iter_mut().fold(0, |start, count| start + std::mem::replace(count, start));
    let mut slots = vec![0; labels.len()];
    for (slot, label) in labels.into_iter().enumerate() {
        slots[next[label]] = slot;
        next[label] += 1;
    }
    (slots, next)
}
