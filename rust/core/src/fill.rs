//! Checked, interruptible and parallel evaluation of an order.

use std::panic::resume_unwind;
use std::sync::Mutex;
use std::thread;

use crate::backend::{Backend, Kernel, Lanes};
use crate::error::check_bound;
use crate::{Order, Poll, Result};

/// Slots that a thread takes at a time, and so the distance between polls: one huge page.
pub const TASK_LEN: usize = 1 << 18;

/// A numbered list of positions to read.
pub trait Positions: Sync {
    /// Fails unless slots `0..count` exist and all lie in an order of `size` positions.
    fn check(&self, count: u64, size: u64) -> Result<()>;

    /// Writes the positions of the slots from `first` on.
    fn write(&self, first: u64, out: &mut [u64]);
}

/// Positions `start`, `start + step`, and so on.
pub struct Progression {
    pub start: u64,
    pub step: i64,
}

impl Positions for Progression {
    fn check(&self, count: u64, size: u64) -> Result<()> {
        let Some(steps) = count.checked_sub(1) else { return Ok(()) };
        let last = i128::from(self.start) + i128::from(steps) * i128::from(self.step);
        check_bound("position", self.start, size)?;
        check_bound("position", u64::try_from(last).unwrap_or(u64::MAX), size)
    }

    fn write(&self, first: u64, out: &mut [u64]) {
        let step = self.step as u64;
        write_progression(self.start.wrapping_add(first.wrapping_mul(step)), step, out);
    }
}

pub(crate) fn write_progression(start: u64, step: u64, out: &mut [u64]) {
    Backend::active().run(ProgressionKernel { start, step, out });
}

struct ProgressionKernel<'a> {
    start: u64,
    step: u64,
    out: &'a mut [u64],
}

impl Kernel for ProgressionKernel<'_> {
    #[inline(always)]
    fn run<const N: usize, L: Lanes>(self, _: L) {
        let mut position = self.start;
        for slot in self.out {
            *slot = position;
            position = position.wrapping_add(self.step);
        }
    }
}

/// The index at one position.
pub fn index_at(order: &dyn Order, position: u64) -> Result<u64> {
    check_bound("position", position, order.size())?;
    let mut value = [position];
    order.map(&mut value)?;
    Ok(value[0])
}

/// Fills `out` with the indices at `positions`, on at most `threads` threads.
pub fn fill(
    order: &dyn Order,
    positions: &dyn Positions,
    out: &mut [u64],
    threads: usize,
    poll: Poll,
) -> Result<()> {
    positions.check(out.len() as u64, order.size())?;
    for_each_chunk(out, order.chunk_len(), threads, poll, |first, chunk| {
        positions.write(first, chunk);
        order.map(chunk)
    })
}

/// Replaces each position in `values` by the index there, on at most `threads` threads.
pub fn replace(order: &dyn Order, values: &mut [u64], threads: usize, poll: Poll) -> Result<()> {
    values.iter().try_for_each(|&position| check_bound("position", position, order.size()))?;
    for_each_chunk(values, order.chunk_len(), threads, poll, |_, chunk| order.map(chunk))
}

/// Threads are scoped to the call because a pool would be dead in a forked loader worker.
fn for_each_chunk(
    out: &mut [u64],
    chunk_len: usize,
    threads: usize,
    poll: Poll,
    work: impl Fn(u64, &mut [u64]) -> Result<()> + Sync,
) -> Result<()> {
    let run = |(start, slots): (usize, &mut [u64])| {
        let firsts = (start..).step_by(chunk_len);
        firsts
            .zip(slots.chunks_mut(chunk_len))
            .try_for_each(|(first, chunk)| work(first as u64, chunk))
    };
    let helpers = threads.min(out.len() / TASK_LEN).saturating_sub(1);
    // Two threads that touch one fresh huge page both wait for it to be zeroed, so tasks end
    // where pages do.
    let to_boundary = out.as_ptr().align_offset(TASK_LEN * size_of::<u64>());
    let (head, rest) = out.split_at_mut(if helpers == 0 { 0 } else { to_boundary % TASK_LEN });
    let rest = (head.len()..).step_by(TASK_LEN).zip(rest.chunks_mut(TASK_LEN));
    let tasks = Mutex::new(Some(std::iter::once((0, head)).chain(rest)));
    let take = || tasks.lock().ok()?.as_mut()?.next();
    thread::scope(|scope| {
        // If the system refuses a thread, the others do its share.
        let help = || std::iter::from_fn(take).try_for_each(run);
        let helpers: Vec<_> =
            (0..helpers).flat_map(|_| thread::Builder::new().spawn_scoped(scope, help)).collect();
        let outcome = std::iter::from_fn(take).try_for_each(|task| {
            run(task)?;
            poll()
        });
        if let Ok(mut tasks) = tasks.lock() {
            *tasks = None;
        }
        outcome?;
        helpers
            .into_iter()
            .try_for_each(|helper| helper.join().unwrap_or_else(|panic| resume_unwind(panic)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Error, Permutation};

    #[test]
    fn the_thread_count_changes_nothing() {
        let order = Permutation::new(1 << 40, 1, 2).unwrap();
        let positions = Progression { start: 1 << 39, step: -3 };
        for threads in [1, 2, 5] {
            let mut out = vec![0; 3 * TASK_LEN + 17];
            fill(&order, &positions, &mut out, threads, &mut || Ok(())).unwrap();
            assert!((0..).zip(out).all(|(slot, index)| index == order.at((1 << 39) - 3 * slot)));
        }
    }

    #[test]
    fn a_failed_poll_ends_the_fill() {
        let order = Permutation::new(1 << 40, 0, 0).unwrap();
        let mut out = vec![u64::MAX; 2 * TASK_LEN];
        let positions = Progression { start: 0, step: 1 };
        let outcome = fill(&order, &positions, &mut out, 1, &mut || Err(Error::Interrupted));
        assert_eq!((outcome, out[TASK_LEN]), (Err(Error::Interrupted), u64::MAX));
    }

    #[test]
    fn positions_outside_the_order_are_refused() {
        let order = Permutation::new(5, 0, 0).unwrap();
        for (start, step) in [(5, -1), (3, 1), (1, -1), (0, i64::MAX)] {
            let positions = Progression { start, step };
            assert!(fill(&order, &positions, &mut [0; 3], 1, &mut || Ok(())).is_err());
        }
        assert!(replace(&order, &mut [0, 5], 1, &mut || Ok(())).is_err());
        assert!(index_at(&order, 5).is_err());
    }
}
