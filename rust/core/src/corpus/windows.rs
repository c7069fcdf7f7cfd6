//! A corpus that takes some of each part, as a split by file does.

use std::ops::Range;
use std::sync::Arc;

use super::supply::{Supply, together};
use super::{Corpus, PartTable};
use crate::Result;
use crate::error::check_range;

/// What is taken of a part, in the part's own numbers.
#[derive(Clone, Debug)]
pub struct Window {
    pub documents: Range<u64>,
    pub tokens: Range<u64>,
}

impl Corpus {
    /// What it takes of each part. For a selection, that is what it chooses from.
    pub fn windows(&self) -> impl Iterator<Item = Window> {
        let table = &self.table;
        let (documents, tokens) = match self.selection {
            None => self.bounds(),
            Some(_) => (0..table.documents(), 0..table.tokens()),
        };
        table.before.windows(2).zip(&table.skipped).map(move |(ends, skipped)| {
            let clipped = |own: &Range<u64>, first, end, skipped| {
                let in_part = |at: u64| at.clamp(first, end) - first + skipped;
                in_part(own.start)..in_part(own.end)
            };
            Window {
                documents: clipped(&documents, ends[0].0, ends[1].0, skipped.0),
                tokens: clipped(&tokens, ends[0].1, ends[1].1, skipped.1),
            }
        })
    }

    /// The corpus of these windows on the same parts. It reads nothing.
    pub fn with_windows(&self, windows: &[Window]) -> Result<Self> {
        Ok(Self::of_table(PartTable::new(Arc::clone(&self.table.parts), windows)?, self.indexed))
    }

    /// A range of each window's documents or, where there is no index, of its tokens.
    pub fn narrowed(&self, supply: &impl Supply, ranges: &[Range<u64>]) -> Result<Vec<Window>> {
        let mut narrowed = Vec::with_capacity(ranges.len());
        let parts = self.table.parts.iter().zip(self.windows());
        together(parts.zip(ranges), |((part, Window { documents, tokens }), range)| {
            let units = if self.indexed { &documents } else { &tokens };
            check_range("stop", range.end, range.start, units.end - units.start)?;
            let Range { start, end } = units.start + range.start..units.start + range.end;
            narrowed.push(match self.indexed {
                true => Window { documents: start..end, tokens: part.extent(supply, start..end)? },
                false => Window { documents, tokens: start..end },
            });
            Ok(())
        })?;
        Ok(narrowed)
    }
}
