//! A shuffle that keeps reads local to a few blocks at a time. Memory is O(blocks + lanes).
//!
//! The blocks are permuted and laid end to end on a *tape*, which is cut into lanes of equal
//! length. A lane's stretch is cut again into *windows* of a few blocks, each shuffled within itself.

mod window;

use crate::error::{MAX_LEN, check_range, reserve};
use crate::fill::write_progression;
use crate::key::{Key, Purpose};
use crate::order::{group_by, offsets, range_at};
use crate::pieces::{in_pieces, poll_at};
use crate::{Order, Permutation, Poll, Result, TASK_LEN};
use window::Window;

pub struct BlockShuffle {
    size: u64,
    lanes: u64,
    /// Where each non-empty block starts on the tape.
    tape_starts: Vec<u64>,
    /// The dataset index of those blocks' first samples.
    first_indices: Vec<u64>,
    /// Where each window starts on the tape, then the tape's end.
    window_starts: Vec<u64>,
    window_key: Key,
}

impl BlockShuffle {
    /// The number of samples in blocks of these sizes.
    pub fn total(sizes: &[u64]) -> Result<u64> {
        Ok(offsets("block_sizes", sizes)?[sizes.len()])
    }

    pub fn new(sizes: &[u64], open_blocks: u64, lanes: u64, seed: u64, epoch: u64) -> Result<Self> {
        Self::with_polls(sizes, open_blocks, lanes, seed, epoch, &mut || Ok(()))
    }

    /// [`BlockShuffle::new`], for a caller who may want to stop.
    pub fn with_polls(
        sizes: &[u64],
        open_blocks: u64,
        lanes: u64,
        seed: u64,
        epoch: u64,
        poll: Poll,
    ) -> Result<Self> {
        check_range("open_blocks", open_blocks, 1, MAX_LEN)?;
        check_range("lanes", lanes, 1, MAX_LEN)?;
        let (offsets, blocks) = (offsets("block_sizes", sizes)?, sizes.len() as u64);
        let order = Permutation::keyed(blocks, Key::new(Purpose::BlockOrder, seed).with(epoch));
        let (mut tape_starts, mut first_indices, mut size) =
            (reserve(blocks)?, reserve(blocks)?, 0);
        in_pieces(sizes.len(), poll, |piece| {
            let mut shuffled: Vec<u64> = piece.map(|place| place as u64).collect();
            order.map(&mut shuffled);
            for block in shuffled.into_iter().map(|block| block as usize) {
                let (first, end) = (offsets[block], offsets[block + 1]);
                if first < end {
                    tape_starts.push(size);
                    first_indices.push(first);
                    size += end - first;
                }
            }
        })?;
        let lanes = lanes.min(size.max(1));
        let window_starts = reserve(blocks / open_blocks + 2 * lanes + 1)?;
        let window_key = Key::new(Purpose::BlockWindow, seed).with(epoch);
        let mut shuffle =
            Self { size, lanes, tape_starts, first_indices, window_starts, window_key };
        for lane in 0..lanes.min(size) {
            shuffle.cut_into_windows(lane, open_blocks, poll)?;
        }
        shuffle.window_starts.push(size);
        Ok(shuffle)
    }

    /// Windows are as equal as can be: a last one with a single block would barely mix.
    fn cut_into_windows(&mut self, lane: u64, open_blocks: u64, poll: Poll) -> Result<()> {
        let start = self.lane_start(lane);
        let first = range_at(&self.tape_starts, start);
        let blocks =
            (range_at(&self.tape_starts, self.lane_start(lane + 1) - 1) + 1 - first) as u64;
        let windows = blocks.div_ceil(open_blocks);
        for window in 0..windows {
            let block = first + part_start(blocks, windows, window) as usize;
            self.window_starts.push(self.tape_starts[block].max(start));
            poll_at(self.window_starts.len(), poll)?;
        }
        Ok(())
    }

    fn lane_start(&self, lane: u64) -> u64 {
        part_start(self.size, self.lanes, lane)
    }

    fn place_of(&self, position: u64) -> u64 {
        self.lane_start(position % self.lanes) + position / self.lanes
    }

    /// The window that holds a place on the tape.
    fn window_at(&self, place: u64) -> Window<'_> {
        let number = range_at(&self.window_starts, place);
        let span = self.window_starts[number]..self.window_starts[number + 1];
        let blocks =
            range_at(&self.tape_starts, span.start)..=range_at(&self.tape_starts, span.end - 1);
        Window {
            shuffle: Permutation::keyed(span.end - span.start, self.window_key.with(number as u64)),
            span,
            tape_starts: &self.tape_starts[blocks.clone()],
            first_indices: &self.first_indices[blocks],
        }
    }

    /// A rank's positions are `step` apart, so each lane's are evenly spaced too, on the tape and
    /// in `positions`. Then nothing is sorted, and only a run's first position is divided.
    fn map_progression(&self, positions: &mut [u64], step: u64) {
        let (first, len, common) = (positions[0], positions.len(), gcd(step, self.lanes));
        let (period, stride) = ((self.lanes / common).min(len as u64) as usize, step / common);
        let mut scratch = vec![0; len.div_ceil(period)];
        for mut slot in 0..period {
            while slot < len {
                let place = self.place_of(first + slot as u64 * step);
                let window = self.window_at(place);
                let inside = (window.span.end - place).div_ceil(stride);
                let run = &mut scratch[..inside.min((len - slot).div_ceil(period) as u64) as usize];
                write_progression(place - window.span.start, stride, run);
                window.read(run, positions[slot..].iter_mut().step_by(period));
                slot += run.len() * period;
            }
        }
    }

    fn map_scattered(&self, positions: &mut [u64]) {
        // Regrouping by lane gives each window a run to vectorise over.
        let groups = self.lanes.min(positions.len() as u64).max(1).next_power_of_two() as usize;
        let group_of = |position: u64| (position % self.lanes) as usize & (groups - 1);
        let (slots, _) = group_by(positions.iter().map(|&p| group_of(p)).collect(), groups);
        let mut places: Vec<u64> = slots.iter().map(|&at| self.place_of(positions[at])).collect();
        let (mut indices, mut done) = (vec![0; places.len()], 0);
        while let Some(&first) = places.get(done) {
            let window = self.window_at(first);
            let len = places[done..].iter().take_while(|place| window.span.contains(place)).count();
            let run = &mut places[done..][..len];
            run.iter_mut().for_each(|place| *place -= window.span.start);
            window.read(run, indices[done..].iter_mut());
            done += len;
        }
        slots.into_iter().zip(indices).for_each(|(slot, index)| positions[slot] = index);
    }
}

/// The distance between positions that ascend evenly.
fn even_step(positions: &[u64]) -> Option<u64> {
    let [first, second, ..] = *positions else { return None };
    let step = second.checked_sub(first).filter(|&step| step > 0)?;
    // With no early exit, this vectorises.
    let pairs = positions.iter().zip(&positions[1..]);
    (pairs.fold(0, |odd, (a, b)| odd | (b.wrapping_sub(*a) ^ step)) == 0).then_some(step)
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// Where part `at` starts when `total` is cut into `parts` that differ by one, longer ones first.
fn part_start(total: u64, parts: u64, at: u64) -> u64 {
    at * (total / parts) + at.min(total % parts)
}

impl Order for BlockShuffle {
    fn size(&self) -> u64 {
        self.size
    }

    fn map(&self, positions: &mut [u64]) -> Result<()> {
        match even_step(positions) {
            Some(step) => self.map_progression(positions, step),
            None => self.map_scattered(positions),
        }
        Ok(())
    }

    fn positions_of(&self, index: u64, _: Poll) -> Result<Vec<u64>> {
        let blocks = self.first_indices.iter().zip(&self.tape_starts);
        let holder = blocks.filter(|&(&first, _)| first <= index && index < self.size).max();
        let Some((first, tape_start)) = holder else { return Ok(Vec::new()) };
        let place = tape_start + (index - first);
        let Window { span, shuffle, .. } = self.window_at(place);
        let place = span.start + shuffle.inverse().at(place - span.start);
        let (short_len, long_lanes) = (self.size / self.lanes, self.size % self.lanes);
        let lane = (place / (short_len + 1)).max(place.saturating_sub(long_lanes) / short_len);
        Ok(vec![(place - self.lane_start(lane)) * self.lanes + lane])
    }

    fn chunk_len(&self) -> usize {
        // Each lane's run must be long enough to repay finding its window.
        self.lanes.saturating_mul(1024).clamp(1 << 14, TASK_LEN as u64) as usize
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn every_epoch_is_a_permutation_with_an_inverse(
            sizes in prop::collection::vec(prop_oneof![Just(0), 0..20u64], 0..20),
            (open_blocks, lanes, seed) in (1..6u64, 1..30u64, any::<u64>()),
        ) {
            let order = BlockShuffle::new(&sizes, open_blocks, lanes, seed, 0).unwrap();
            let mut indices: Vec<u64> = (0..sizes.iter().sum()).collect();
            order.map(&mut indices).unwrap();
            for (position, &index) in (0..).zip(&indices) {
                prop_assert_eq!(order.positions_of(index, &mut || Ok(())).unwrap(), [position]);
            }
        }

        #[test]
        fn runs_of_positions_agree_with_single_ones(
            sizes in prop::collection::vec(prop_oneof![Just(0), 0..4u64, 0..400u64], 0..20),
            (open_blocks, lanes, first, step) in (1..9u64, 1..9u64, 0..9u64, 1..13usize),
            backwards in any::<bool>(),
        ) {
            let order = BlockShuffle::new(&sizes, open_blocks, lanes, 0, 0).unwrap();
            let mut values: Vec<u64> = (first..order.size).step_by(step).collect();
            if backwards {
                values.reverse();
            }
            let single = |&position| crate::index_at(&order, position).unwrap();
            let expected: Vec<u64> = values.iter().map(single).collect();
            order.map(&mut values).unwrap();
            prop_assert_eq!(values, expected);
        }
    }
}
