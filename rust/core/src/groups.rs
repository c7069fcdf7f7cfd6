//! Batches that hold one group each, built from one window of an order at a time.
//!
//! A group's samples are cut into batches in the order's sequence, and a batch stands where one of
//! its own samples stood. So at any point each group has had its share of the order so far, give or
//! take a batch. Shuffling the batches would lose that, and blur a mixture's phases.

use rustc_hash::FxHashMap;

use crate::error::{MAX_LEN, check_range};
use crate::key::{Key, Purpose};
use crate::{Batches, Error, Packer, Result, Samples};

/// A group has at most one short batch in a window, so 80 groups leave 2% of them short.
const BATCHES_IN_A_WINDOW: u64 = 4096;
/// About 0.1 s of packing, and 64 MiB of indices.
const MAX_WINDOW_LEN: u64 = 1 << 23;

/// The samples in a full batch.
pub enum Sizes {
    Same(u64),
    /// (label, size)
    ByLabel(Vec<(i64, u64)>),
}

/// One group's samples in a window.
struct Group {
    size: usize,
    slots: Vec<u32>,
}

pub struct Grouping {
    sizes: Sizes,
    window_len: u64,
    shuffled: bool,
    drop_short: bool,
}

impl Grouping {
    pub fn new(mut sizes: Sizes, shuffled: bool, drop_short: bool) -> Result<Self> {
        let all = match &mut sizes {
            Sizes::Same(size) => vec![*size],
            Sizes::ByLabel(pairs) => {
                pairs.sort_unstable();
                pairs.iter().map(|&(_, size)| size).collect()
            }
        };
        all.iter().try_for_each(|&size| check_range("batch_size", size, 1, MAX_LEN))?;
        let largest = all.into_iter().max().unwrap_or(1);
        let window_len = largest.saturating_mul(BATCHES_IN_A_WINDOW).clamp(1 << 14, MAX_WINDOW_LEN);
        Ok(Self { sizes, window_len, shuffled, drop_short })
    }

    /// The window's groups as they first appear, so that the labels' values decide nothing.
    fn groups(&self, samples: Samples) -> Result<Vec<Group>> {
        let (mut numbers, mut groups) = (FxHashMap::default(), Vec::new());
        // The label last seen for each low byte, with its group: quicker than the map. No label
        // matches at first, since each of these has another low byte than its place.
        let mut recent: [(i64, usize); 256] = std::array::from_fn(|byte| (byte as i64 + 1, 0));
        for (slot, &label) in (0..).zip(samples.values) {
            let seen = &mut recent[usize::from(label as u8)];
            if seen.0 != label {
                *seen = (label, *numbers.entry(label).or_insert(groups.len()));
                if seen.1 == groups.len() {
                    let size = self.size_of(samples.indices[slot as usize], label)?;
                    groups.push(Group { size, slots: Vec::new() });
                }
            }
            groups[seen.1].slots.push(slot);
        }
        Ok(groups)
    }

    #[cold]
    fn size_of(&self, index: u64, label: i64) -> Result<usize> {
        let size = match &self.sizes {
            Sizes::Same(size) => *size,
            Sizes::ByLabel(pairs) => match pairs.binary_search_by_key(&label, |pair| pair.0) {
                Ok(at) => pairs[at].1,
                Err(_) => {
                    return Err(Error::Invalid(format!(
                        "groups[{index}] is {label}, which the dict of batch sizes lacks"
                    )));
                }
            },
        };
        Ok(usize::try_from(size).unwrap_or(usize::MAX))
    }

    /// Adds one group's batches, each beside the slot at which it stands.
    fn cut<'a>(&self, group: &'a Group, key: Key, batches: &mut Vec<(u32, &'a [u32])>) {
        let (mut slots, size) = (&group.slots[..], group.size);
        let (count, left_over) = (slots.len().div_ceil(size) as u64, slots.len() % size);
        // Were it always the last, every window would end in a run of short batches.
        let short = if self.shuffled { key.below(count) } else { count - 1 };
        for at in 0..count {
            let len = if at == short && left_over > 0 { left_over } else { size };
            let batch;
            (batch, slots) = slots.split_at(len);
            let row = if self.shuffled { key.with(at).below(len as u64) } else { 0 };
            if len == size || !self.drop_short {
                batches.push((batch[row as usize], batch));
            }
        }
    }
}

impl Packer for Grouping {
    fn window_len(&self) -> u64 {
        self.window_len
    }

    fn pack(&self, samples: Samples, seed: u64, epoch: u64, window: u64) -> Result<Batches> {
        let (groups, mut batches) = (self.groups(samples)?, Vec::new());
        let key = Key::new(Purpose::GroupedBatches, seed).with(epoch).with(window);
        for (number, group) in (0..).zip(&groups) {
            self.cut(group, key.with(number), &mut batches);
        }
        // Each group's are in order already, and the stable sort only merges such runs.
        batches.sort_by_key(|&(slot, _)| slot);
        let lists = batches.into_iter().map(|(_, slots)| slots.iter().map(|&slot| slot as usize));
        Ok(samples.batches(lists))
    }

    fn count(&self, samples: Samples) -> Result<u64> {
        let batches = |group: &Group| match self.drop_short {
            true => group.slots.len() / group.size,
            false => group.slots.len().div_ceil(group.size),
        };
        Ok(self.groups(samples)?.iter().map(batches).sum::<usize>() as u64)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn batches_hold_one_group_and_at_most_one_of_a_groups_is_short(
            labels in prop::collection::vec(-2..3i64, 0..200),
            sizes in prop::array::uniform5(1..9u64),
            (shuffled, drop_short, seed) in any::<(bool, bool, u64)>(),
        ) {
            let all: Vec<u64> = (0..labels.len() as u64).collect();
            let samples = Samples::new(&all, &labels).unwrap();
            let by_label = Sizes::ByLabel((-2..).zip(sizes).collect());
            let grouping = Grouping::new(by_label, shuffled, drop_short).unwrap();
            let Batches { mut indices, bounds } = grouping.pack(samples, seed, 0, 0).unwrap();
            prop_assert_eq!(grouping.count(samples).unwrap() + 1, bounds.len() as u64);
            let mut short = [0; 5];
            for bounds in bounds.windows(2) {
                let batch = &indices[bounds[0] as usize..bounds[1] as usize];
                let label = labels[batch[0] as usize];
                prop_assert!(batch.iter().all(|&index| labels[index as usize] == label));
                let group = (label + 2) as usize;
                prop_assert!(batch.len() as u64 <= sizes[group]);
                short[group] += u32::from((batch.len() as u64) < sizes[group]);
            }
            prop_assert!(short.iter().all(|&count| count <= u32::from(!drop_short)));
            indices.sort_unstable();
            prop_assert!(indices.is_sorted_by(|a, b| a < b) && (drop_short || indices == all));
        }
    }
}
