//! Weighted draws with replacement, by Walker's alias method: O(1) a draw, 8 bytes a sample.

use std::hint::select_unpredictable;
use std::sync::Arc;

use crate::error::{MAX_LEN, check_range, reserve};
use crate::key::{Key, Purpose};
use crate::order::scan_for;
use crate::pieces::{in_pieces, poll_at};
use crate::weights::Weights;
use crate::{Error, Order, Poll, Result};

/// Columns of equal capacity, each holding part of its own sample's mass and part of one other's.
pub struct AliasTable {
    /// The column's own mass, above the bits that name the other sample.
    columns: Vec<u64>,
    capacity: u64,
}

impl AliasTable {
    /// Builds the table in place, in one sweep over the light samples and one over the heavy.
    pub fn new(weights: &[f64], poll: Poll) -> Result<Self> {
        let weights = Weights::check(weights, poll)?;
        let mut masses = weights.to_integers(poll)?;
        let capacity = fill_whole_columns(&mut masses, weights.positive, poll)?;
        let is_light = light_bits(&masses, capacity, poll)?;
        let (len, shift) = (masses.len(), alias_bits(masses.len()));
        let mut heavies = set_bits(is_light.iter().map(|word| !word)).take_while(|&at| at < len);
        // The masses average `capacity`, so a heavy sample is left for as long as one is needed.
        let mut next_heavy = || heavies.next().unwrap_or(0);
        let mut heavy = next_heavy();
        let mut left = masses[heavy];
        let mut turn = 0;
        for light in set_bits(is_light.iter().copied()) {
            turn += 1;
            poll_at(turn, poll)?;
            left -= capacity - masses[light];
            masses[light] = masses[light] << shift | heavy as u64;
            while left < capacity {
                turn += 1;
                poll_at(turn, poll)?;
                let next = next_heavy();
                masses[heavy] = left << shift | next as u64;
                (heavy, left) = (next, masses[next] - (capacity - left));
            }
        }
        for (turn, full) in std::iter::once(heavy).chain(heavies).enumerate() {
            masses[full] = capacity << shift;
            poll_at(turn, poll)?;
        }
        Ok(Self { columns: masses, capacity })
    }

    /// The table's contents, for [`AliasTable::from_columns`].
    pub fn columns(&self) -> (&[u64], u64) {
        (&self.columns, self.capacity)
    }

    pub fn from_columns(stored: &[u64], capacity: u64) -> Result<Self> {
        if stored.is_empty() {
            return Err(Error::Invalid("an alias table needs at least one column".into()));
        }
        let mut columns = reserve(stored.len() as u64)?;
        columns.extend_from_slice(stored);
        Ok(Self { columns, capacity })
    }

    /// One epoch of `size` independent draws.
    pub fn draws(self: &Arc<Self>, size: u64, seed: u64, epoch: u64) -> Result<AliasDraws> {
        check_range("epoch_size", size, 0, MAX_LEN)?;
        Ok(AliasDraws {
            table: self.clone(),
            size,
            key: Key::new(Purpose::AliasDraw, seed).with(epoch),
        })
    }
}

/// Tops up the positive masses until their total divides evenly, and returns a column's share.
fn fill_whole_columns(masses: &mut [u64], positive: u64, poll: Poll) -> Result<u64> {
    let (mut total, len) = (0, masses.len() as u64);
    in_pieces(masses.len(), poll, |piece| total += masses[piece].iter().sum::<u64>())?;
    let mut missing = total.next_multiple_of(len) - total;
    let each = missing.div_ceil(positive);
    in_pieces(masses.len(), poll, |piece| {
        for mass in &mut masses[piece] {
            let gift = if *mass > 0 { each.min(missing) } else { 0 };
            *mass += gift;
            missing -= gift;
        }
    })?;
    Ok(total.div_ceil(len))
}

fn alias_bits(len: usize) -> u32 {
    usize::BITS - (len - 1).leading_zeros()
}

/// A bit for each mass below `capacity`. Walking bits spares the sweep a coin-flip branch.
fn light_bits(masses: &[u64], capacity: u64, poll: Poll) -> Result<Vec<u64>> {
    let word =
        |chunk: &[u64]| chunk.iter().rfold(0, |word, &mass| word << 1 | u64::from(mass < capacity));
    let mut words = reserve(masses.len().div_ceil(64) as u64)?;
    in_pieces(masses.len(), poll, |piece| words.extend(masses[piece].chunks(64).map(word)))?;
    Ok(words)
}

fn set_bits(words: impl Iterator<Item = u64>) -> impl Iterator<Item = usize> {
    words.enumerate().flat_map(|(at, mut word)| {
        std::iter::from_fn(move || {
            let bit = (word != 0).then(|| 64 * at + word.trailing_zeros() as usize);
            word &= word.wrapping_sub(1);
            bit
        })
    })
}

/// One epoch's draws from an [`AliasTable`].
pub struct AliasDraws {
    table: Arc<AliasTable>,
    size: u64,
    key: Key,
}

impl Order for AliasDraws {
    fn size(&self) -> u64 {
        self.size
    }

    fn map(&self, positions: &mut [u64]) -> Result<()> {
        const BLOCK: usize = 256;
        let AliasTable { columns, capacity } = &*self.table;
        let shift = alias_bits(columns.len());
        let (mut heights, mut entries) = ([0; BLOCK], [0; BLOCK]);
        for block in positions.chunks_mut(BLOCK) {
            for (value, height) in block.iter_mut().zip(&mut heights) {
                let draw = self.key.with(*value);
                (*value, *height) =
                    (draw.below(columns.len() as u64), draw.with(0).below(*capacity));
            }
            // A loop of nothing but loads keeps the most cache misses in flight.
            block.iter().zip(&mut entries).for_each(|(&at, entry)| *entry = columns[at as usize]);
            for ((value, height), entry) in block.iter_mut().zip(heights).zip(entries) {
                *value = select_unpredictable(
                    height < entry >> shift,
                    *value,
                    entry & ((1 << shift) - 1),
                );
            }
        }
        Ok(())
    }

    fn positions_of(&self, index: u64, poll: Poll) -> Result<Vec<u64>> {
        scan_for(self, index, poll)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn columns_hold_exactly_each_samples_mass(
            mut weights in prop::collection::vec(prop_oneof![Just(0.0), Just(1.0), 0.0..9.0], 0..200),
        ) {
            weights.push(1.0);
            let poll: Poll = &mut || Ok(());
            let table = AliasTable::new(&weights, poll).unwrap();
            let (shift, mut held) = (alias_bits(weights.len()), vec![0; weights.len()]);
            for (own, column) in table.columns.iter().enumerate() {
                held[own] += column >> shift;
                held[(column & ((1 << shift) - 1)) as usize] += table.capacity - (column >> shift);
            }
            let checked = Weights::check(&weights, poll).unwrap();
            let mut masses = checked.to_integers(poll).unwrap();
            fill_whole_columns(&mut masses, checked.positive, poll).unwrap();
            prop_assert!(held.iter().zip(&weights).all(|(&mass, &weight)| (mass > 0) == (weight > 0.0)));
            prop_assert_eq!(held, masses);
        }
    }
}
