//! A shuffle that keeps reads local to a few blocks at a time. Memory is O(blocks + lanes).
//!
//! The blocks are permuted and laid end to end on a *tape*, which is cut into lanes of equal
//! length. A lane's stretch is cut again into *windows* of a few blocks, each shuffled within itself.

use crate::error::{MAX_LEN, check_range, reserve};
use crate::key::{Key, Purpose};
use crate::order::{for_each_run, group_by, offsets, part_at};
use crate::{Order, Permutation, Poll, Result};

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
        check_range("open_blocks", open_blocks, 1, MAX_LEN)?;
        check_range("lanes", lanes, 1, MAX_LEN)?;
        let (offsets, blocks) = (offsets("block_sizes", sizes)?, sizes.len() as u64);
        let mut shuffled = reserve(blocks)?;
        shuffled.extend(0..blocks);
        Permutation::keyed(blocks, Key::new(Purpose::BlockOrder, seed).with(epoch))
            .map(&mut shuffled);

        let (mut tape_starts, mut first_indices, mut size) =
            (reserve(blocks)?, reserve(blocks)?, 0);
        for block in
            shuffled.into_iter().map(|block| block as usize).filter(|&block| sizes[block] > 0)
        {
            tape_starts.push(size);
            first_indices.push(offsets[block]);
            size += sizes[block];
        }
        let lanes = lanes.min(size.max(1));
        let window_starts = reserve(blocks / open_blocks + 2 * lanes + 1)?;
        let window_key = Key::new(Purpose::BlockWindow, seed).with(epoch);
        let mut shuffle =
            Self { size, lanes, tape_starts, first_indices, window_starts, window_key };
        (0..lanes.min(size)).for_each(|lane| shuffle.cut_into_windows(lane, open_blocks));
        shuffle.window_starts.push(size);
        Ok(shuffle)
    }

    /// Windows are as equal as can be: a last one with a single block would barely mix.
    fn cut_into_windows(&mut self, lane: u64, open_blocks: u64) {
        let start = self.lane_start(lane);
        let first = part_at(&self.tape_starts, start);
        let blocks = (part_at(&self.tape_starts, self.lane_start(lane + 1) - 1) + 1 - first) as u64;
        let windows = blocks.div_ceil(open_blocks);
        for window in 0..windows {
            let block = first + part_start(blocks, windows, window) as usize;
            self.window_starts.push(self.tape_starts[block].max(start));
        }
    }

    fn lane_start(&self, lane: u64) -> u64 {
        part_start(self.size, self.lanes, lane)
    }

    fn window_shuffle(&self, window: usize) -> Permutation {
        let len = self.window_starts[window + 1] - self.window_starts[window];
        Permutation::keyed(len, self.window_key.with(window as u64))
    }

    /// Replaces places on the tape by indices.
    fn read_tape(&self, places: &mut [u64]) {
        let find_window = |place| {
            let window = part_at(&self.window_starts, place);
            (window, self.window_starts[window]..self.window_starts[window + 1])
        };
        for_each_run(places, find_window, |window, run| {
            self.window_shuffle(window).map(run);
            let (start, end) = (self.window_starts[window], self.window_starts[window + 1]);
            let blocks = part_at(&self.tape_starts, start)..=part_at(&self.tape_starts, end - 1);
            let (starts, indices) =
                (&self.tape_starts[blocks.clone()], &self.first_indices[blocks]);
            for value in run {
                let block = part_at(starts, start + *value);
                *value = indices[block] + (start + *value - starts[block]);
            }
        });
    }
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
        // Ranks read lanes in turn. Regrouping by lane gives each window a run to vectorise over.
        let groups = self.lanes.min(positions.len() as u64).max(1).next_power_of_two() as usize;
        let group_of = |position: u64| (position % self.lanes) as usize & (groups - 1);
        let (slots, _) = group_by(positions.iter().map(|&p| group_of(p)).collect(), groups);
        let place = |position: u64| self.lane_start(position % self.lanes) + position / self.lanes;
        let mut places: Vec<u64> = slots.iter().map(|&slot| place(positions[slot])).collect();
        self.read_tape(&mut places);
        slots.into_iter().zip(places).for_each(|(slot, index)| positions[slot] = index);
        Ok(())
    }

    fn positions_of(&self, index: u64, _: Poll) -> Result<Vec<u64>> {
        let blocks = self.first_indices.iter().zip(&self.tape_starts);
        let holder = blocks.filter(|&(&first, _)| first <= index && index < self.size).max();
        let Some((first, tape_start)) = holder else { return Ok(Vec::new()) };
        let place = tape_start + (index - first);
        let window = part_at(&self.window_starts, place);
        let start = self.window_starts[window];
        let place = start + self.window_shuffle(window).inverse().at(place - start);
        let (short_len, long_lanes) = (self.size / self.lanes, self.size % self.lanes);
        let lane = (place / (short_len + 1)).max(place.saturating_sub(long_lanes) / short_len);
        Ok(vec![(place - self.lane_start(lane)) * self.lanes + lane])
    }

    fn chunk_len(&self) -> usize {
        1 << 13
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
    }
}
