//! Which of a mixture's sources holds an index.

use crate::Result;
use crate::error::check_bound;
use crate::order::range_at;

/// Sources laid end to end in one dataset.
pub struct SourceTable {
    /// Each source's first index, and then the dataset's size.
    starts: Vec<u64>,
}

impl SourceTable {
    /// A total that is too large saturates. The mixture itself refuses it, with the sizes.
    pub fn new(sizes: &[u64]) -> Self {
        let ends = sizes.iter().scan(0, |end: &mut u64, &size| {
            *end = end.saturating_add(size);
            Some(*end)
        });
        Self { starts: std::iter::once(0).chain(ends).collect() }
    }

    pub fn starts(&self) -> &[u64] {
        &self.starts
    }

    /// The number of an index's source, and the index's row there.
    pub fn locate(&self, index: u64) -> Result<(u64, u64)> {
        check_bound("index", index, self.starts[self.starts.len() - 1])?;
        let source = range_at(&self.starts, index);
        Ok((source as u64, index - self.starts[source]))
    }

    /// Looks each of a batch's indices up. One that `laps` does not reach is in lap 0.
    pub fn route(&self, indices: &[u64], laps: &[u64]) -> Result<Routed> {
        let mut places = Vec::with_capacity(indices.len());
        for (slot, &index) in indices.iter().enumerate() {
            let (source, row) = self.locate(index)?;
            places.push((source as usize, slot, row));
        }
        places.sort_unstable();
        let lap = |slot| laps.get(slot).copied().unwrap_or(0);
        Ok(Routed {
            sources: places.iter().map(|&(source, ..)| source).collect(),
            slots: places.iter().map(|&(_, slot, _)| slot).collect(),
            draws: places.iter().map(|&(_, slot, row)| (row, lap(slot))).collect(),
        })
    }
}

/// A batch, sorted by source.
pub struct Routed {
    sources: Vec<usize>,
    slots: Vec<usize>,
    draws: Vec<(u64, u64)>,
}

/// One source's part of a batch.
pub struct Share<'a> {
    pub source: usize,
    /// Its places in the batch, ascending.
    pub slots: &'a [usize],
    /// The source's own row, and the lap, for each of those.
    pub draws: &'a [(u64, u64)],
}

impl Routed {
    pub fn slots(&self) -> usize {
        self.slots.len()
    }

    /// Each slot's source.
    pub fn sources(&self) -> Vec<usize> {
        let mut sources = vec![0; self.slots.len()];
        self.slots.iter().zip(&self.sources).for_each(|(&slot, &source)| sources[slot] = source);
        sources
    }

    pub fn shares(&self) -> impl Iterator<Item = Share<'_>> {
        self.sources.chunk_by(usize::eq).scan(0, |first, same| {
            let own = *first..*first + same.len();
            *first = own.end;
            Some(Share {
                source: same[0],
                slots: &self.slots[own.clone()],
                draws: &self.draws[own],
            })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn empty_sources_hold_no_index() {
        let table = SourceTable::new(&[0, 2, 0, 0, 1, 0]);
        let found: Vec<_> = (0..4).map(|index| table.locate(index).ok()).collect();
        assert_eq!(found, [Some((1, 0)), Some((1, 1)), Some((4, 0)), None]);
        assert!(SourceTable::new(&[]).locate(0).is_err());
    }

    #[test]
    fn each_source_gets_its_slots_rows_and_laps() {
        let table = SourceTable::new(&[3, 0, 2]);
        let routed = table.route(&[4, 0, 3, 2], &[7, 8, 9]).unwrap();
        let shares: Vec<_> = routed.shares().map(|s| (s.source, s.slots, s.draws)).collect();
        assert_eq!(shares[0], (0, &[1, 3][..], &[(0, 8), (2, 0)][..]));
        assert_eq!(shares[1..], [(2, &[0, 2][..], &[(1, 7), (0, 9)][..])]);
        assert_eq!(routed.sources(), [2, 0, 2, 0]);
        assert!(table.route(&[5], &[]).is_err());
    }
}
