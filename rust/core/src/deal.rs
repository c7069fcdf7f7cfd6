//! Dealing: which positions of an order go to which rank, at which step.
//!
//! A rank's *slots* are its samples in one pass, numbered from 0. A plain sampler is a deal with
//! batches of one. Padding is dealt as positions past the end, which wrap to the order's start.

use crate::error::{MAX_LEN, check_bound, check_range, reserve};
use crate::fill::write_progression;
use crate::{Error, Order, Poll, Positions, Result, fill, index_at};

/// What becomes of the last step when too few positions are left to fill it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tail {
    /// Cut it evenly, with fewer repeats than there are ranks.
    Pad,
    /// Repeat positions until every batch is full.
    Fill,
    /// Leave it out.
    Drop,
    /// Cut it as `Pad` does, without the repeats and without empty batches.
    Uneven,
    /// Cut it into the batches that one rank would make, and give the short one a step to itself.
    /// A rank with no batch in a step repeats another rank's, so no batch is partly padding.
    Whole,
}

/// How one step's positions are shared out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cut {
    /// Each rank takes one run.
    Runs,
    /// Ranks take turns, so that a block shuffle's lane stays on one rank.
    Turns,
    /// Turns, but runs in an incomplete last step: its padding then comes last in rank order.
    TurnsThenRuns,
}

/// The shape of a job, as one of its ranks sees it.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub replicas: u64,
    pub rank: u64,
    pub batch_size: u64,
    pub tail: Tail,
    pub cut: Cut,
}

/// One rank's share of the positions `start..size`. Every query is O(1).
#[derive(Clone, Copy, Debug)]
pub struct Deal {
    size: u64,
    start: u64,
    layout: Layout,
    full_steps: u64,
    /// Rows per rank after the full steps, padding included. Only `Tail::Whole` makes two steps
    /// of them.
    tail_width: u64,
}

impl Deal {
    pub fn new(size: u64, start: u64, layout: Layout) -> Result<Self> {
        let Layout { replicas, rank, batch_size, tail, .. } = layout;
        check_range("size", size, 0, MAX_LEN)?;
        check_range("position", start, 0, size)?;
        check_range("num_replicas", replicas, 1, MAX_LEN)?;
        check_range("rank", rank, 0, replicas - 1)?;
        check_range("batch_size", batch_size, 1, MAX_LEN / replicas)?;
        let global_batch = replicas * batch_size;
        let left_over = (size - start) % global_batch;
        let tail_width = match tail {
            Tail::Pad | Tail::Uneven => left_over.div_ceil(replicas),
            Tail::Fill if left_over > 0 => batch_size,
            Tail::Fill | Tail::Drop => 0,
            Tail::Whole if left_over >= batch_size => batch_size + left_over % batch_size,
            Tail::Whole => left_over,
        };
        Ok(Self { size, start, layout, full_steps: (size - start) / global_batch, tail_width })
    }

    /// This rank's batches.
    pub fn steps(&self) -> u64 {
        self.slots().div_ceil(self.layout.batch_size)
    }

    /// This rank's samples, padding included.
    pub fn slots(&self) -> u64 {
        match self.layout.tail {
            Tail::Uneven => self.real_slots(),
            _ => self.full_steps * self.layout.batch_size + self.tail_width,
        }
    }

    /// This rank's samples that are not padding. They come first.
    pub fn real_slots(&self) -> u64 {
        let tail = self.real_rows(self.full_steps) + self.real_rows(self.full_steps + 1);
        self.full_steps * self.layout.batch_size + tail
    }

    /// The rows of this rank's batch at `step` that are not padding.
    pub fn real_rows(&self, step: u64) -> u64 {
        if step >= self.all_steps()
            || self.whole_batches(step).is_some_and(|n| self.layout.rank >= n)
        {
            return 0;
        }
        let (first, stride) = self.run(step);
        self.size.saturating_sub(first).div_ceil(stride).min(self.width(step))
    }

    /// All ranks' real rows in a step that has padding, or 0 for any other step.
    pub fn rows_before_padding(&self, step: u64) -> u64 {
        let real = self.position_after(step.saturating_add(1)) - self.position_after(step);
        if self.padding() > 0 && real < self.width(step) * self.layout.replicas { real } else { 0 }
    }

    /// The global position once every rank has taken `steps` steps. A dropped tail is consumed.
    pub fn position_after(&self, steps: u64) -> u64 {
        if steps >= self.all_steps() {
            self.size
        } else if steps > self.full_steps {
            self.size - self.width(steps)
        } else {
            self.step_start(steps)
        }
    }

    /// Every (step, rank) that is dealt `position`, padding included, in order.
    pub fn locate(&self, position: u64) -> Result<Vec<(u64, u64)>> {
        check_bound("position", position, self.size)?;
        let Layout { replicas, batch_size, tail, .. } = self.layout;
        if tail == Tail::Whole && position >= self.step_start(self.full_steps) {
            let step =
                self.full_steps + u64::from(position >= self.position_after(self.full_steps + 1));
            let first = (position - self.position_after(step)) / batch_size;
            let apart = self.whole_batches(step).unwrap_or(1);
            let mut found = reserve((replicas - first).div_ceil(apart))?;
            found.extend((first..replicas).step_by(apart as usize).map(|rank| (step, rank)));
            return Ok(found);
        }
        let end = if matches!(tail, Tail::Drop | Tail::Whole) {
            self.size - self.left_over()
        } else {
            self.size + self.padding()
        };
        let copies = end.saturating_sub(position).div_ceil(self.size);
        let mut found = reserve(copies)?;
        let dealt = (0..copies).map(|copy| position + copy * self.size);
        found.extend(dealt.filter(|&dealt| dealt >= self.start).map(|dealt| {
            let step = (dealt - self.start) / (replicas * batch_size);
            let offset = dealt - self.step_start(step);
            (
                step,
                if self.takes_turns(step) { offset % replicas } else { offset / self.width(step) },
            )
        }));
        Ok(found)
    }

    /// The positions that do not fill a last step.
    pub fn left_over(&self) -> u64 {
        self.size - self.step_start(self.full_steps)
    }

    /// The repeats dealt to all ranks together.
    pub fn padding(&self) -> u64 {
        match self.layout.tail {
            Tail::Pad | Tail::Fill | Tail::Whole => {
                self.tail_width * self.layout.replicas - self.left_over()
            }
            Tail::Drop | Tail::Uneven => 0,
        }
    }

    /// This rank's positions from slot `first` on.
    pub fn slots_from(&self, first: u64) -> Slots {
        Slots { deal: *self, first }
    }

    fn step_start(&self, step: u64) -> u64 {
        self.start + step * self.layout.replicas * self.layout.batch_size
    }

    fn width(&self, step: u64) -> u64 {
        let batch_size = self.layout.batch_size;
        match step.checked_sub(self.full_steps) {
            None => batch_size,
            Some(later) => {
                self.tail_width.saturating_sub(later.saturating_mul(batch_size)).min(batch_size)
            }
        }
    }

    /// The steps of the rank that takes the most.
    fn all_steps(&self) -> u64 {
        self.full_steps + self.tail_width.div_ceil(self.layout.batch_size)
    }

    /// How many different batches an existing step has, if `Tail::Whole` cuts it.
    fn whole_batches(&self, step: u64) -> Option<u64> {
        let rows = || self.position_after(step + 1) - self.position_after(step);
        (self.layout.tail == Tail::Whole && step >= self.full_steps)
            .then(|| rows().div_ceil(self.layout.batch_size))
    }

    fn takes_turns(&self, step: u64) -> bool {
        match self.layout.cut {
            Cut::Runs => false,
            Cut::Turns => true,
            Cut::TurnsThenRuns => step < self.full_steps,
        }
    }

    /// The first position of this rank's batch at `step`, and the distance between its rows.
    fn run(&self, step: u64) -> (u64, u64) {
        let Layout { replicas, rank, .. } = self.layout;
        if let Some(batches) = self.whole_batches(step) {
            return (self.position_after(step) + rank % batches * self.layout.batch_size, 1);
        }
        match self.takes_turns(step) {
            true => (self.step_start(step) + rank, replicas),
            false => (self.step_start(step) + rank * self.width(step), 1),
        }
    }

    fn write(&self, mut slot: u64, mut out: &mut [u64]) {
        let Layout { replicas, batch_size, .. } = self.layout;
        let (mut step, mut row) = (slot / batch_size, slot % batch_size);
        // Then the batches of all full steps line up in one progression.
        let seamless = batch_size == 1 || replicas == 1 || self.takes_turns(0);
        while step < self.full_steps && !out.is_empty() {
            let (first, stride) = self.run(step);
            let (stride, end) =
                if seamless { (replicas, self.full_steps) } else { (stride, step + 1) };
            let len = (end * batch_size - slot).min(out.len() as u64);
            let (run, rest) = out.split_at_mut(len as usize);
            write_progression(first + row * stride, stride, run);
            (step, row, slot, out) = (end, 0, slot + len, rest);
        }
        while !out.is_empty() {
            let (first, stride) = self.run(step);
            let (run, rest) = out.split_at_mut((batch_size - row).min(out.len() as u64) as usize);
            for (row, position) in (row..).zip(run) {
                *position = (first + row * stride) % self.size;
            }
            (step, row, out) = (step + 1, 0, rest);
        }
    }
}

/// The end of a deal, from one of its slots on.
pub struct Slots {
    deal: Deal,
    first: u64,
}

impl Positions for Slots {
    fn check(&self, count: u64, size: u64) -> Result<()> {
        if size < self.deal.size {
            let message = format!("a deal of {} cannot read an order of {size}", self.deal.size);
            return Err(Error::Invalid(message));
        }
        match count.checked_sub(1) {
            Some(last) => check_bound("slot", self.first.saturating_add(last), self.deal.slots()),
            None => Ok(()),
        }
    }

    fn write(&self, first: u64, out: &mut [u64]) {
        self.deal.write(self.first + first, out);
    }
}

/// [`fill`], for a rank's slots from `first` on.
///
/// Padding wraps to the epoch's start, where a source may since have been dropped. The epoch's last
/// sample then pads instead.
pub fn fill_dealt(
    order: &dyn Order,
    deal: &Deal,
    first: u64,
    out: &mut [u64],
    threads: usize,
    poll: Poll,
) -> Result<()> {
    let (slots, real) = (deal.slots_from(first), deal.real_slots().saturating_sub(first));
    match fill(order, &slots, out, threads, poll) {
        Err(Error::Dropped(_)) if real < out.len() as u64 => {
            let (real, padding) = out.split_at_mut(real as usize);
            padding.fill(index_at(order, order.size() - 1)?);
            fill(order, &slots, real, threads, poll)
        }
        outcome => outcome,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    /// One rank's batches, as unwrapped positions, from a list of all of them.
    fn model(size: u64, start: u64, layout: Layout) -> Vec<Vec<u64>> {
        let (replicas, rank) = (layout.replicas as usize, layout.rank as usize);
        let global_batch = replicas * layout.batch_size as usize;
        let positions: Vec<u64> = (start..size).collect();
        let batches = positions.chunks(global_batch).map(|step| {
            let full = step.len() == global_batch;
            let padded_len = match layout.tail {
                Tail::Fill => global_batch,
                Tail::Drop if !full => return Vec::new(),
                _ => step.len().next_multiple_of(replicas),
            };
            let padded: Vec<u64> = (step[0]..).take(padded_len).collect();
            let mut batch = match (layout.cut, full) {
                (Cut::Runs, _) | (Cut::TurnsThenRuns, false) => {
                    padded.chunks(padded_len / replicas).nth(rank).unwrap().to_vec()
                }
                _ => padded.into_iter().skip(rank).step_by(replicas).collect(),
            };
            batch.retain(|&position| position < size || layout.tail != Tail::Uneven);
            batch
        });
        batches.filter(|batch| !batch.is_empty()).collect()
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn a_deal_matches_the_list_model(
            (size, start) in (0..80u64).prop_flat_map(|size| (Just(size), 0..=size)),
            (replicas, rank) in (1..7u64).prop_flat_map(|replicas| (Just(replicas), 0..replicas)),
            batch_size in 1..6u64,
            tail in select(vec![Tail::Pad, Tail::Fill, Tail::Drop, Tail::Uneven]),
            cut in select(vec![Cut::Runs, Cut::Turns, Cut::TurnsThenRuns]),
        ) {
            let layout = Layout { replicas, rank, batch_size, tail, cut };
            let (deal, batches) = (Deal::new(size, start, layout).unwrap(), model(size, start, layout));
            let wrapped: Vec<u64> = batches.concat().iter().map(|position| position % size).collect();
            prop_assert_eq!((deal.steps(), deal.slots()), (batches.len() as u64, wrapped.len() as u64));
            for first in 0..wrapped.len() {
                let mut out = vec![0; (wrapped.len() - first).min(9)];
                deal.write(first as u64, &mut out);
                prop_assert_eq!(&out, &wrapped[first..][..out.len()]);
            }
            for (step, batch) in (0..).zip(&batches) {
                let real = batch.iter().filter(|&&position| position < size).count();
                prop_assert_eq!(deal.real_rows(step), real as u64);
                prop_assert_eq!(deal.position_after(step), start + step * replicas * batch_size);
            }
            for position in 0..size {
                let found = deal.locate(position).unwrap().into_iter().filter(|at| at.1 == rank).map(|at| at.0);
                let slots = (0..).zip(&wrapped).filter(|(_, dealt)| **dealt == position);
                prop_assert!(found.eq(slots.map(|(slot, _)| slot / batch_size)));
            }
        }
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn a_whole_tail_deals_the_batches_of_one_rank(
            (size, start) in (0..80u64).prop_flat_map(|size| (Just(size), 0..=size)),
            (replicas, rank) in (1..7u64).prop_flat_map(|replicas| (Just(replicas), 0..replicas)),
            batch_size in 1..6u64,
        ) {
            let layout = Layout { replicas, rank, batch_size, tail: Tail::Whole, cut: Cut::Runs };
            let deal = Deal::new(size, start, layout).unwrap();
            let positions: Vec<u64> = (start..size).collect();
            let (whole, short) = positions.split_at(positions.len() - positions.len() % batch_size as usize);
            let steps = whole.chunks((replicas * batch_size) as usize).chain(short.chunks(batch_size as usize));
            let (mut slots, mut real_slots, mut seen) = (Vec::new(), 0, Vec::new());
            for (step, rows) in (0..).zip(steps) {
                let batches: Vec<_> = rows.chunks(batch_size as usize).collect();
                let (own, count) = (batches[rank as usize % batches.len()], batches.len() as u64);
                let real = if rank < count { own.len() as u64 } else { 0 };
                prop_assert_eq!((deal.real_rows(step), deal.position_after(step)), (real, rows[0]));
                prop_assert_eq!(deal.rows_before_padding(step), if count < replicas { rows.len() as u64 } else { 0 });
                slots.extend(own);
                seen.extend(own.iter().map(|&position| (position, step)));
                real_slots += real;
            }
            prop_assert_eq!((deal.slots(), deal.real_slots()), (slots.len() as u64, real_slots));
            for first in 0..slots.len() {
                let mut out = vec![0; slots.len() - first];
                deal.write(first as u64, &mut out);
                prop_assert_eq!(&out, &slots[first..]);
            }
            let located = (0..size).flat_map(|position| {
                let found = deal.locate(position).unwrap().into_iter();
                found.filter(|at| at.1 == rank).map(move |at| (position, at.0))
            });
            prop_assert!(located.eq(seen));
        }
    }

    #[test]
    fn the_largest_job_does_not_overflow() {
        let (replicas, batch_size) = (1 << 31, (1 << 32) - 1);
        let layout =
            Layout { replicas, rank: replicas - 1, batch_size, tail: Tail::Fill, cut: Cut::Runs };
        let deal = Deal::new(MAX_LEN, 0, layout).unwrap();
        let mut last = [0];
        deal.write(deal.slots() - 1, &mut last);
        assert_eq!((deal.steps(), last[0]), (2, 2 * replicas * batch_size - 1 - MAX_LEN));
        assert!(Deal::new(MAX_LEN, 0, Layout { batch_size: 1 << 32, ..layout }).is_err());
    }
}
