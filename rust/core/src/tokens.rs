//! Batches under a token budget, built from one window of an order at a time.

use std::borrow::Cow;

use crate::error::{MAX_LEN, check_range};
use crate::key::{Key, Purpose};
use crate::order::group_by;
use crate::{Batches, Error, Packer, Permutation, Result, Samples};

/// How many batches a `Sum` packing keeps open for later samples to top up.
const OPEN_BATCHES: usize = 8;

/// What a batch costs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cost {
    /// Its longest sample times its rows.
    Padded,
    /// Its samples' lengths added up.
    Sum,
}

/// What becomes of a sample that is over the budget by itself.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TooLong {
    Raise,
    /// It counts as the whole budget, and so has a batch to itself.
    Alone,
}

/// A limit on each batch's cost and rows.
#[derive(Clone, Copy)]
pub struct Budget {
    max_tokens: u64,
    max_rows: u64,
    cost: Cost,
    too_long: TooLong,
}

impl Budget {
    pub fn new(max_tokens: u64, max_rows: u64, cost: Cost, too_long: TooLong) -> Result<Self> {
        check_range("max_tokens", max_tokens, 1, MAX_LEN)?;
        check_range("max_rows", max_rows, 1, MAX_LEN)?;
        Ok(Self { max_tokens, max_rows, cost, too_long })
    }

    /// The lengths, each within the budget, and a number that none is above.
    fn checked<'a>(self, samples: Samples<'a>) -> Result<(Cow<'a, [u64]>, u64)> {
        let lengths: &[u64] = bytemuck::cast_slice(samples.values);
        // Unlike a maximum, these two vectorise on every CPU. A top bit marks a fault.
        let (bits, over) = lengths.iter().fold((0, 0), |(bits, over), &length| {
            (bits | length, over | self.max_tokens.wrapping_sub(length))
        });
        let ceiling = self.max_tokens.min(bits);
        if bits | over <= MAX_LEN {
            return Ok((lengths.into(), ceiling));
        }
        for (index, &length) in samples.indices.iter().zip(samples.values) {
            let is_refused = self.too_long == TooLong::Raise && length > self.max_tokens as i64;
            if length < 0 || is_refused {
                let hint = if is_refused { ": too_long=\"alone\" gives it a batch" } else { "" };
                return Err(Error::Invalid(format!(
                    "lengths[{index}] must be between 0 and max_tokens = {}, got {length}{hint}",
                    self.max_tokens
                )));
            }
        }
        Ok((lengths.iter().map(|&length| length.min(self.max_tokens)).collect(), ceiling))
    }

    /// The rows of a padded batch whose longest has this length.
    fn rows(self, longest: u64) -> usize {
        (self.max_tokens / longest.max(1)).min(self.max_rows).min(u32::MAX.into()) as usize
    }

    /// Longest first, so that a batch's first row decides how many rows it takes.
    fn pack_by_length(self, lengths: &[u64], ceiling: u64) -> (Vec<usize>, Vec<usize>) {
        let slots = if suits_counting(lengths, ceiling) {
            let labels = lengths.iter().map(|length| (ceiling - length) as usize).collect();
            group_by(labels, ceiling as usize + 1).0
        } else {
            let mut slots: Vec<usize> = (0..lengths.len()).collect();
            slots.sort_by_key(|&slot| ceiling - lengths[slot]);
            slots
        };
        let (mut ends, mut end) = (Vec::new(), 0);
        while let Some(&first) = slots.get(end) {
            end += self.rows(lengths[first]).min(slots.len() - end);
            ends.push(end);
        }
        (slots, ends)
    }

    fn count_by_length(self, lengths: &[u64], ceiling: u64) -> usize {
        if !suits_counting(lengths, ceiling) {
            return self.pack_by_length(lengths, ceiling).1.len();
        }
        let mut samples = vec![0u32; ceiling as usize + 1];
        lengths.iter().for_each(|&length| samples[length as usize] += 1);
        let (mut batches, mut free_rows) = (0, 0);
        for (length, &count) in samples.iter().enumerate().rev() {
            while free_rows < count as usize {
                free_rows += self.rows(length as u64);
                batches += 1;
            }
            free_rows -= count as usize;
        }
        batches
    }

    /// In the order's own sequence, so that a batch stays a random mix of lengths. Gives each
    /// sample's batch to `place`, and returns how many batches there are.
    #[inline(always)]
    fn fit_first(self, lengths: &[u64], mut place: impl FnMut(usize)) -> usize {
        // The latest batches but the newest, oldest first. Those not yet opened fit nothing.
        let mut older = [Room::default(); OPEN_BATCHES - 1];
        // Most samples fit none of those, and then only registers are touched.
        let (mut newest, mut widest_older, mut batches) = (Room::default(), 0, 0);
        for length in lengths.iter().map(|&length| length.max(1)) {
            if length <= widest_older {
                let fits = |bits: u32, room: &Room| bits << 1 | u32::from(room.tokens >= length);
                let at = older.iter().rfold(0, fits).trailing_zeros() as usize;
                older[at].take(length);
                widest_older = widest(&older);
                place(batches + at - OPEN_BATCHES);
                continue;
            }
            if length > newest.tokens {
                older.copy_within(1.., 0);
                older[OPEN_BATCHES - 2] = newest;
                widest_older = widest(&older);
                newest = Room { tokens: self.max_tokens, rows: self.max_rows };
                batches += 1;
            }
            newest.take(length);
            place(batches - 1);
        }
        batches
    }
}

/// Whether a counting sort's table would be small beside the window.
fn suits_counting(lengths: &[u64], ceiling: u64) -> bool {
    ceiling < 8 * lengths.len() as u64
}

/// What an open batch can still take. One with no rows left has no tokens left either.
#[derive(Clone, Copy, Default)]
struct Room {
    tokens: u64,
    rows: u64,
}

impl Room {
    #[inline(always)]
    fn take(&mut self, length: u64) {
        self.rows -= 1;
        self.tokens = if self.rows == 0 { 0 } else { self.tokens - length };
    }
}

#[inline(always)]
fn widest(rooms: &[Room]) -> u64 {
    rooms.iter().fold(0, |widest, room| room.tokens.max(widest))
}

impl Packer for Budget {
    /// It grows with the budget, so that a window keeps many batches.
    fn window_len(&self) -> u64 {
        self.max_tokens.clamp(1 << 14, 1 << 22)
    }

    fn pack(&self, samples: Samples, seed: u64, epoch: u64, window: u64) -> Result<Batches> {
        let (lengths, ceiling) = self.checked(samples)?;
        let (slots, ends) = match self.cost {
            Cost::Padded => self.pack_by_length(&lengths, ceiling),
            Cost::Sum => {
                let mut labels = Vec::with_capacity(lengths.len());
                let batches = self.fit_first(&lengths, |batch| labels.push(batch));
                group_by(labels, batches)
            }
        };
        let key = Key::new(Purpose::TokenBatches, seed).with(epoch).with(window);
        let mut shuffled: Vec<u64> = (0..ends.len() as u64).collect();
        Permutation::keyed(ends.len() as u64, key).map(&mut shuffled);
        Ok(samples.batches(shuffled.into_iter().map(|batch| batch as usize).map(|batch| {
            let start = batch.checked_sub(1).map_or(0, |previous| ends[previous]);
            slots[start..ends[batch]].iter().copied()
        })))
    }

    fn count(&self, samples: Samples) -> Result<u64> {
        let (lengths, ceiling) = self.checked(samples)?;
        Ok(match self.cost {
            Cost::Padded => self.count_by_length(&lengths, ceiling),
            Cost::Sum => self.fit_first(&lengths, |_| {}),
        } as u64)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn batches_hold_each_sample_once_within_the_budget(
            lengths in prop::collection::vec(0..=300i64, 0..200),
            (max_tokens, cost) in (200..2000u64, prop_oneof![Just(Cost::Padded), Just(Cost::Sum)]),
            max_rows in prop_oneof![1..9u64, Just(MAX_LEN)],
        ) {
            let all: Vec<u64> = (0..lengths.len() as u64).collect();
            let samples = Samples::new(&all, &lengths).unwrap();
            let budget = Budget::new(max_tokens, max_rows, cost, TooLong::Alone).unwrap();
            let mut batches = budget.pack(samples, 0, 0, 0).unwrap();
            prop_assert_eq!(budget.count(samples).unwrap() + 1, batches.bounds.len() as u64);
            for bounds in batches.bounds.windows(2) {
                let batch = &batches.indices[bounds[0] as usize..bounds[1] as usize];
                let rows = batch.iter().map(|&index| lengths[index as usize] as u64);
                let spent = match cost {
                    Cost::Padded => rows.max().unwrap() * batch.len() as u64,
                    Cost::Sum => rows.sum(),
                };
                prop_assert!((1..=max_rows).contains(&(batch.len() as u64)));
                prop_assert!(spent <= max_tokens || batch.len() == 1);
            }
            batches.indices.sort_unstable();
            prop_assert_eq!(batches.indices, all);
        }
    }
}
