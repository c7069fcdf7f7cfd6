//! Documents of tokens, and the sequences that are cut from them.
//!
//! A [`Corpus`] joins [`Part`]s, which are token files or Arrow chunks, and reads their stored
//! offsets in place. A tape lays its documents end to end for one lap, and [`Sequences`] cuts that
//! into a model's inputs. Files may hold anything, so each offset is checked when it is used.

mod boundaries;
mod integers;
mod part;
mod part_table;
mod row;
mod sequences;
mod tape;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;

pub use boundaries::Boundaries;
pub use bytes::Bytes;
pub use integers::Integers;
pub use part::Part;
pub use row::{Labels, Marks, Row};
pub use sequences::Sequences;
pub use tape::Span;

use self::part_table::PartTable;
use crate::error::{check_bound, check_range};
use crate::{Error, Result, digest};

/// Opening checks whole indexes up to this many entries in all, which takes about a millisecond.
const CHECKED_ON_OPENING: u64 = 1 << 17;

/// A run of documents. Clones and slices share their parts.
#[derive(Clone)]
pub struct Corpus {
    table: Arc<PartTable>,
    documents: Range<u64>,
    tokens: Range<u64>,
    /// Otherwise each part counts as one document, and real documents may straddle parts.
    indexed: bool,
}

impl Corpus {
    pub fn new(parts: Vec<Part>, indexed: bool) -> Result<Self> {
        Ok(Self::whole(PartTable::new(parts, CHECKED_ON_OPENING)?, indexed))
    }

    fn whole(table: PartTable, indexed: bool) -> Self {
        let (documents, tokens) = table.before[table.parts.len()];
        Self { table: Arc::new(table), documents: 0..documents, tokens: 0..tokens, indexed }
    }

    pub fn documents(&self) -> u64 {
        self.documents.end - self.documents.start
    }

    pub fn tokens(&self) -> u64 {
        self.tokens.end - self.tokens.start
    }

    /// A range of documents or, where there is no index, of tokens.
    pub fn slice(&self, start: u64, stop: u64) -> Result<Self> {
        check_range("stop", stop, 0, if self.indexed { self.documents() } else { self.tokens() })?;
        check_range("start", start, 0, stop)?;
        let (documents, tokens) = if self.indexed {
            (self.documents.start + start..self.documents.start + stop, self.extent(start..stop)?)
        } else {
            let parts_upto = |token| {
                self.table.before.partition_point(|b| b.1 <= self.tokens.start + token) as u64
            };
            let first = parts_upto(start) - 1;
            (first..if start < stop { parts_upto(stop - 1) } else { first }, start..stop)
        };
        let tokens = self.tokens.start + tokens.start..self.tokens.start + tokens.end;
        Ok(Self { documents, tokens, ..self.clone() })
    }

    /// The tokens before a document, or all of them for the one past the last.
    #[inline(always)]
    fn start(&self, document: u64) -> Result<u64> {
        if document == 0 || document == self.documents() {
            return Ok(if document == 0 { 0 } else { self.tokens() });
        }
        let (at, within) = self.table.find(self.documents.start + document);
        let part = &self.table.parts[at];
        match part.start(within).map(|start| self.table.before[at].1 + start) {
            Some(start) if (self.tokens.start..=self.tokens.end).contains(&start) => {
                Ok(start - self.tokens.start)
            }
            _ => Err(part.outside(within)),
        }
    }

    #[inline(always)]
    fn prefetch(&self, document: u64) {
        let (part, within) = self.table.find(self.documents.start + document);
        self.table.parts[part].prefetch(within);
    }

    /// Prepares for [`Corpus::locate`].
    fn prefetch_length(&self, document: u64) {
        let (part, within) = self.table.find(self.documents.start + document);
        self.table.parts[part].lengths.iter().for_each(|lengths| lengths.prefetch(within));
    }

    /// The tokens of a run of documents.
    #[inline(always)]
    fn extent(&self, documents: Range<u64>) -> Result<Range<u64>> {
        let (start, end) = (self.start(documents.start)?, self.start(documents.end)?);
        if start <= end { Ok(start..end) } else { Err(self.backwards(documents)) }
    }

    /// Bisects a run of documents that ends before it starts, for one that does so too.
    #[cold]
    fn backwards(&self, Range { mut start, mut end }: Range<u64>) -> Error {
        while end - start > 1 {
            let middle = start.midpoint(end);
            match (self.start(start), self.start(middle)) {
                (Ok(first), Ok(second)) if first > second => end = middle,
                (Ok(_), Ok(_)) => start = middle,
                (Err(error), _) | (_, Err(error)) => return error,
            }
        }
        let (part, within) = self.table.find(self.documents.start + start);
        self.table.parts[part].backwards(within)
    }

    /// The part that holds a document, and its tokens there, once its offsets have been checked.
    pub fn locate(&self, document: u64) -> Result<(usize, Range<u64>)> {
        check_bound("document", document, self.documents())?;
        let (part, within) = self.table.find(self.documents.start + document);
        self.table.parts[part].check(within)?;
        let Range { start, end } = self.extent(document..document + 1)?;
        let start_in_part = self.tokens.start + start - self.table.before[part].1;
        Ok((part, start_in_part..start_in_part + (end - start)))
    }

    /// A hash of the counts, and of evenly spread runs of offsets and of tokens. Saved state holds
    /// it, so it never changes. It ignores formats, token types and how indexed files are divided.
    pub fn fingerprint(&self) -> Result<u64> {
        let mut words = vec![self.documents(), self.tokens(), u64::from(self.indexed)];
        for document in spread(self.documents()) {
            words.push(self.start(document)?);
        }
        let before = &self.table.before;
        for token in spread(self.tokens()).map(|token| self.tokens.start + token) {
            let at = before.partition_point(|&(_, first)| first <= token) - 1;
            let (part, within) = (&self.table.parts[at], token - before[at].1);
            let word = part.tokens.get(within) as u64;
            let masked = part.loss.as_ref().is_some_and(|loss| loss[within as usize] == 0);
            words.push(if masked { !word } else { word });
        }
        Ok(digest(words))
    }
}

/// All of `0..len` if it is short, or else 64 runs of 64 from its start to its end.
fn spread(len: u64) -> impl Iterator<Item = u64> {
    const RUNS: u64 = 64;
    const RUN: u64 = 64;
    let gaps = u128::from(len.saturating_sub(RUNS * RUN));
    (0..len.min(RUNS * RUN))
        .map(move |at| at + (gaps * u128::from(at / RUN) / u128::from(RUNS - 1)) as u64)
}
