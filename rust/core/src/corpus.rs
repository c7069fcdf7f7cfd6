//! Documents of tokens, and the sequences that are cut from them.
//!
//! A [`Corpus`] joins [`Part`]s, which are token files or Arrow chunks. A tape lays its documents
//! end to end for one lap, and [`Sequences`] cuts that, or packs it. A sequence is made in three
//! steps:
//!
//! 1. *Choose* its spans, which reads offsets through a [`Supply`], and gives a [`Choice`].
//! 2. *Read* the choice's byte ranges. That is the caller's job: nothing here does I/O.
//! 3. *Write* those bytes to a [`Row`].
//!
//! Files may hold anything, so each offset is checked when it is used.

mod best_fit;
mod boundaries;
mod choice;
mod fingerprint;
mod integers;
mod part;
mod part_table;
mod row;
mod search;
mod sequences;
mod slots;
mod supply;
mod tape;
#[cfg(test)]
mod tests;
mod whole;

use std::ops::Range;
use std::sync::Arc;

pub use best_fit::MAX_PACKED_LEN;
pub use boundaries::Boundaries;
pub use choice::Choice;
pub use integers::{IntegerType, Integers, prefetch};
pub use part::Part;
pub use row::{Labels, Marks, Row};
pub use sequences::{Packing, Sequences};
pub use supply::{ByteRange, FileId, Missing, Supply};
pub use tape::{Shuffle, Span};
pub use whole::{Overlong, Whole};

use self::part_table::PartTable;
use self::supply::together;
use crate::error::{check_bound, check_range};
use crate::{Error, Result};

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
        let table = PartTable::new(parts)?;
        let (documents, tokens) = table.before[table.parts.len()];
        Ok(Self { table: Arc::new(table), documents: 0..documents, tokens: 0..tokens, indexed })
    }

    pub fn check_small_indexes(&self, supply: &impl Supply) -> Result<()> {
        let mut budget = CHECKED_ON_OPENING;
        together(&self.table.parts, |part| {
            let entries = part.documents().max(part.pieces);
            let Some(left) = budget.checked_sub(entries) else { return Ok(()) };
            budget = left;
            together(0..part.documents(), |document| part.check(supply, document))
        })
    }

    pub fn part(&self, number: usize) -> Option<&Part> {
        self.table.parts.get(number)
    }

    /// Its documents and its tokens, among those of all the parts.
    pub fn bounds(&self) -> (Range<u64>, Range<u64>) {
        (self.documents.clone(), self.tokens.clone())
    }

    /// The slice that has these [`Corpus::bounds`]. It reads nothing.
    pub fn with_bounds(&self, documents: Range<u64>, tokens: Range<u64>) -> Result<Self> {
        let before = &self.table.before;
        let (all_documents, all_tokens) = before[before.len() - 1];
        let in_part_of = |document, token| {
            let (part, _) = self.table.find(document);
            (before[part].1..=before[part + 1].1).contains(&token)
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

    /// Each part that has any of its tokens, and those tokens' numbers there.
    pub fn stretches(&self) -> impl Iterator<Item = (usize, Range<u64>)> {
        self.table.before.windows(2).enumerate().filter_map(|(part, ends)| {
            let (start, end) = (ends[0].1.max(self.tokens.start), ends[1].1.min(self.tokens.end));
            (start < end).then(|| (part, start - ends[0].1..end - ends[0].1))
        })
    }

    pub fn documents(&self) -> u64 {
        self.documents.end - self.documents.start
    }

    pub fn tokens(&self) -> u64 {
        self.tokens.end - self.tokens.start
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
    fn start(&self, supply: &impl Supply, document: u64) -> Result<u64> {
        if document == 0 || document == self.documents() {
            return Ok(if document == 0 { 0 } else { self.tokens() });
        }
        let (at, within) = self.table.find(self.documents.start + document);
        let part = &self.table.parts[at];
        let start = self.table.before[at].1 + part.start(supply, within)?;
        let is_own = (self.tokens.start..=self.tokens.end).contains(&start);
        if is_own { Ok(start - self.tokens.start) } else { Err(part.outside(within)) }
    }

    /// The document that holds a token, and the tokens before it. It reads only the token's part.
    fn document_at(&self, supply: &impl Supply, token: u64) -> Result<(u64, u64)> {
        let (at, token_within) = self.table.find_token(self.tokens.start + token);
        let part = &self.table.parts[at];
        let within = part.document_at(supply, token_within)?;
        let document = self.table.before[at].0 + within;
        if self.documents.contains(&document) {
            let document = document - self.documents.start;
            let extent = self.extent(supply, document..document + 1)?;
            if extent.contains(&token) {
                return Ok((document, extent.start));
            }
        }
        Err(part.outside(within))
    }

    #[inline(always)]
    fn prefetch(&self, supply: &impl Supply, document: u64) {
        let (part, within) = self.table.find(self.documents.start + document);
        self.table.parts[part].prefetch(supply, within);
    }

    /// Prepares for [`Corpus::locate`].
    fn prefetch_length(&self, supply: &impl Supply, document: u64) {
        let (part, within) = self.table.find(self.documents.start + document);
        self.table.parts[part].prefetch_length(supply, within);
    }

    /// The tokens of a run of documents.
    #[inline(always)]
    fn extent(&self, supply: &impl Supply, documents: Range<u64>) -> Result<Range<u64>> {
        let end = self.start(supply, documents.end);
        let (start, end) = (self.start(supply, documents.start)?, end?);
        if start <= end { Ok(start..end) } else { Err(self.backwards(supply, documents)) }
    }

    /// Bisects a run of documents that ends before it starts, for one that does so too.
    #[cold]
    fn backwards(&self, supply: &impl Supply, Range { mut start, mut end }: Range<u64>) -> Error {
        while end - start > 1 {
            let middle = start.midpoint(end);
            match (self.start(supply, start), self.start(supply, middle)) {
                (Ok(first), Ok(second)) if first > second => end = middle,
                (Ok(_), Ok(_)) => start = middle,
                (Err(error), _) | (_, Err(error)) => return error,
            }
        }
        let (part, within) = self.table.find(self.documents.start + start);
        self.table.parts[part].backwards(within)
    }

    /// The part that holds a document, and its tokens there, once its offsets have been checked.
    pub fn locate(&self, supply: &impl Supply, document: u64) -> Result<(usize, Range<u64>)> {
        check_bound("document", document, self.documents())?;
        let (part, within) = self.table.find(self.documents.start + document);
        self.table.parts[part].check(supply, within)?;
        let Range { start, end } = self.extent(supply, document..document + 1)?;
        let start_in_part = self.tokens.start + start - self.table.before[part].1;
        Ok((part, start_in_part..start_in_part + (end - start)))
    }

    /// Writes the lengths of the documents from `first` on. It checks only that their offsets rise.
    pub fn lengths_from(&self, supply: &impl Supply, first: u64, out: &mut [u64]) -> Result<()> {
        // A supply fetches more than it is asked for, and a miss costs more than a read.
        const STRIDE: usize = 32;
        let end = first.saturating_add(out.len() as u64);
        check_range("stop", end, 0, self.documents())?;
        together((first..=end).step_by(STRIDE), |at| self.start(supply, at).map(drop))?;
        let mut before = self.start(supply, first)?;
        together((first..end).zip(out), |(document, length)| {
            let after = self.start(supply, document + 1)?;
            let backwards = || self.backwards(supply, document..document + 1);
            (*length, before) = (after.checked_sub(before).ok_or_else(backwards)?, after);
            Ok(())
        })
    }

    /// Writes each document's length, once its offsets have been checked.
    pub fn lengths(&self, supply: &impl Supply, documents: &[u64], out: &mut [u64]) -> Result<()> {
        together(documents.iter().zip(out), |(&document, length)| {
            self.locate(supply, document).map(|(_, tokens)| *length = tokens.end - tokens.start)
        })
    }
}
