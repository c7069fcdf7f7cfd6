//! Splits: a range of a corpus, or a window of each of its parts.

use std::ops::Range;
use std::sync::Arc;

use super::supply::{Supply, together};
use super::{Corpus, PartTable, Window};
use crate::error::check_range;
use crate::{Error, Result};

impl Corpus {
    /// Its documents and its tokens, among those of all the parts or of all its selection.
    pub fn bounds(&self) -> (Range<u64>, Range<u64>) {
        (self.documents.clone(), self.tokens.clone())
    }

    /// The slice that has these [`Corpus::bounds`]. It reads nothing.
    pub fn with_bounds(&self, documents: Range<u64>, tokens: Range<u64>) -> Result<Self> {
        let before = &self.table.before;
        let (all_documents, all_tokens) = match &self.selection {
            None => (self.table.documents(), self.table.tokens()),
            Some(selection) => (selection.documents(), selection.tokens),
        };
        let in_part_of = |document, token| {
            self.selection.is_some() || {
                let (part, _) = self.table.find(document);
                (before[part].1..=before[part + 1].1).contains(&token)
            }
        };
        let fits = documents.start <= documents.end
            && documents.end <= all_documents
            && tokens.start <= tokens.end
            && tokens.end <= all_tokens
            && if documents.is_empty() {
                tokens.is_empty()
            } else {
                in_part_of(documents.start, tokens.start)
                    && in_part_of(documents.end - 1, tokens.end)
            };
        if !fits {
            let cause =
                format!("documents {documents:?} cannot be tokens {tokens:?} of these files");
            return Err(Error::Invalid(cause));
        }
        Ok(Self { documents, tokens, ..self.clone() })
    }

    /// A range of documents or, where there is no index, of tokens.
    pub fn slice(&self, supply: &impl Supply, start: u64, stop: u64) -> Result<Self> {
        check_range("stop", stop, 0, if self.indexed { self.documents() } else { self.tokens() })?;
        check_range("start", start, 0, stop)?;
        let (documents, tokens) = if self.indexed {
            (
                self.documents.start + start..self.documents.start + stop,
                self.extent(supply, start..stop)?,
            )
        } else {
            let before = &self.table.before;
            let holder =
                |token| before[before.partition_point(|b| b.1 <= self.tokens.start + token) - 1].0;
            let first = holder(start);
            (first..if start < stop { holder(stop - 1) + 1 } else { first }, start..stop)
        };
        let tokens = self.tokens.start + tokens.start..self.tokens.start + tokens.end;
        Ok(Self { documents, tokens, ..self.clone() })
    }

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
