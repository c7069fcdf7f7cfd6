//! Batches under a token budget, built from one window of an order at a time.

use crate::error::{MAX_LEN, check_range};
use crate::key::{Key, Purpose};
use crate::order::group_by;
use crate::{Error, Permutation, Result};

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

/// A limit on each batch's cost.
#[derive(Clone, Copy)]
pub struct Budget {
    max_tokens: u64,
    cost: Cost,
}

/// Batch b is `indices[bounds[b]..bounds[b + 1]]`.
pub struct Batches {
    pub indices: Vec<u64>,
    pub bounds: Vec<u64>,
}

impl Budget {
    pub fn new(max_tokens: u64, cost: Cost) -> Result<Self> {
        check_range("max_tokens", max_tokens, 1, MAX_LEN)?;
        Ok(Self { max_tokens, cost })
    }

    /// Samples in a window. It grows with the budget, so that a window keeps many batches.
    pub fn window_len(self) -> u64 {
        self.max_tokens.clamp(1 << 14, 1 << 22)
    }

    /// Packs one window's samples, whose lengths are given beside them, and shuffles the batches.
    pub fn pack(
        self,
        indices: &[u64],
        lengths: &[i64],
        seed: u64,
        epoch: u64,
        window: u64,
    ) -> Result<Batches> {
        let lengths = self.checked(indices, lengths)?;
        let (slots, ends) = match self.cost {
            Cost::Padded => self.pack_by_length(lengths),
            Cost::Sum => self.pack_first_fit(lengths),
        };
        let key = Key::new(Purpose::TokenBatches, seed).with(epoch).with(window);
        let mut shuffled: Vec<u64> = (0..ends.len() as u64).collect();
        Permutation::keyed(ends.len() as u64, key).map(&mut shuffled);

        let mut batches = Batches { indices: Vec::with_capacity(indices.len()), bounds: vec![0] };
        for batch in shuffled.into_iter().map(|batch| batch as usize) {
            let start = batch.checked_sub(1).map_or(0, |previous| ends[previous]);
            batches.indices.extend(slots[start..ends[batch]].iter().map(|&slot| indices[slot]));
            batches.bounds.push(batches.indices.len() as u64);
        }
        Ok(batches)
    }

    fn checked<'a>(self, indices: &[u64], lengths: &'a [i64]) -> Result<&'a [u64]> {
        check_range(
            "the count of lengths",
            lengths.len() as u64,
            indices.len() as u64,
            indices.len() as u64,
        )?;
        match indices.iter().zip(lengths).find(|&(_, &length)| length as u64 > self.max_tokens) {
            None => Ok(bytemuck::cast_slice(lengths)),
            Some((index, length)) => Err(Error::Invalid(format!(
                "lengths[{index}] must be between 0 and max_tokens = {}, got {length}",
                self.max_tokens
            ))),
        }
    }

    /// Longest first, so that a batch's first row decides how many rows it takes.
    fn pack_by_length(self, lengths: &[u64]) -> (Vec<usize>, Vec<usize>) {
        let longest = lengths.iter().copied().max().unwrap_or(0);
        let slots = if longest < 8 * lengths.len() as u64 {
            group_by(
                lengths.iter().map(|length| (longest - length) as usize).collect(),
                longest as usize + 1,
            )
            .0
        } else {
            let mut slots: Vec<usize> = (0..lengths.len()).collect();
            slots.sort_by_key(|&slot| longest - lengths[slot]);
            slots
        };
        let (mut ends, mut end) = (Vec::new(), 0);
        while let Some(&first) = slots.get(end) {
            end +=
                (self.max_tokens / lengths[first].max(1)).min((slots.len() - end) as u64) as usize;
            ends.push(end);
        }
        (slots, ends)
    }

    /// In the order's own sequence, so that a batch stays a random mix of lengths.
    fn pack_first_fit(self, lengths: &[u64]) -> (Vec<usize>, Vec<usize>) {
        // Room in the latest batches, oldest first. Those not yet opened fit nothing.
        let (mut room, mut batches) = ([0; OPEN_BATCHES], 0);
        let place = |&length: &u64| {
            let length = length.max(1);
            let fits = room.iter().rfold(0u32, |bits, &room| bits << 1 | u32::from(room >= length));
            let mut open = fits.trailing_zeros() as usize;
            if fits == 0 {
                room.copy_within(1.., 0);
                (open, batches) = (OPEN_BATCHES - 1, batches + 1);
                room[open] = self.max_tokens;
            }
            room[open] -= length;
            batches + open - OPEN_BATCHES
        };
        let labels = lengths.iter().map(place).collect();
        group_by(labels, batches)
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
            (max_tokens, cost) in (300..2000u64, prop_oneof![Just(Cost::Padded), Just(Cost::Sum)]),
        ) {
            let all: Vec<u64> = (0..lengths.len() as u64).collect();
            let mut batches = Budget::new(max_tokens, cost).unwrap().pack(&all, &lengths, 0, 0, 0).unwrap();
            for bounds in batches.bounds.windows(2) {
                let batch = &batches.indices[bounds[0] as usize..bounds[1] as usize];
                let rows = batch.iter().map(|&index| lengths[index as usize] as u64);
                let spent = match cost {
                    Cost::Padded => rows.max().unwrap() * batch.len() as u64,
                    Cost::Sum => rows.sum(),
                };
                prop_assert!(!batch.is_empty() && spent <= max_tokens);
            }
            batches.indices.sort_unstable();
            prop_assert_eq!(batches.indices, all);
        }
    }
}
