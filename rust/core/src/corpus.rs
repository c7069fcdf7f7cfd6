//! Documents of tokens, and the sequences that are cut from them.
//!
//! A [`Corpus`] joins [`Part`]s, which are token files or Arrow chunks, and may select among their
//! documents. A tape lays its documents end to end for one lap, and [`Sequences`] cuts that, or
//! packs it. A sequence is made in three steps:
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
mod lengths;
mod part;
mod part_table;
mod rest;
mod row;
mod search;
mod selection;
mod selection_table;
mod sequences;
mod slots;
mod splits;
mod supply;
mod tape;
#[cfg(test)]
mod tests;
mod whole;
mod whole_laps;

use std::ops::Range;
use std::sync::Arc;

pub use best_fit::MAX_PACKED_LEN;
pub use boundaries::Boundaries;
pub use choice::{Choice, Marks};
pub use integers::{IntegerType, Integers, prefetch};
pub use part::{Part, Window};
pub use rest::Progress;
pub use row::{Labels, Row};
pub use selection::SelectionRow;
pub use sequences::{Packing, RowCost, Sequences};
pub use supply::{ByteRange, FileId, Missing, Supply, together};
pub use tape::{Shuffle, Span};
pub use whole::{Overlong, Whole};
pub use whole_laps::LaterLaps;

use self::part_table::PartTable;
use self::search::last_at_most;
use self::selection_table::Selection;
use crate::error::check_bound;
use crate::{Error, Result};

/// Opening checks whole indexes up to this many entries in all, which takes about a millisecond.
const CHECKED_ON_OPENING: u64 = 1 << 17;

/// A run of documents. Clones and slices share their parts.
#[derive(Clone)]
pub struct Corpus {
    table: Arc<PartTable>,
    /// If there is one, the two ranges count its documents and tokens, and not the table's.
    selection: Option<Selection>,
    documents: Range<u64>,
    tokens: Range<u64>,
    /// Otherwise each part counts as one document, and real documents may straddle parts.
    indexed: bool,
}

impl Corpus {
    pub fn new(parts: Vec<Part>, indexed: bool) -> Result<Self> {
        parts.iter().try_for_each(Part::check_shape)?;
        let windows: Vec<_> = parts.iter().map(Part::whole).collect();
        Ok(Self::of_table(PartTable::new(parts.into(), &windows)?, indexed))
    }

    fn of_table(table: PartTable, indexed: bool) -> Self {
        let (documents, tokens) = (0..table.documents(), 0..table.tokens());
        Self { table: Arc::new(table), selection: None, documents, tokens, indexed }
    }

    pub fn check_small_indexes(&self, supply: &impl Supply) -> Result<()> {
        let mut budget = CHECKED_ON_OPENING;
        together(self.table.parts.iter(), |part| {
            let entries = part.documents().max(part.pieces);
            let Some(left) = budget.checked_sub(entries) else { return Ok(()) };
            budget = left;
            together(0..part.documents(), |document| part.check(supply, document))
        })
    }

    pub fn part(&self, number: usize) -> Option<&Part> {
        self.table.parts.get(number)
    }

    pub fn documents(&self) -> u64 {
        self.documents.end - self.documents.start
    }

    pub fn tokens(&self) -> u64 {
        self.tokens.end - self.tokens.start
    }

    /// The tokens before a document, or all of them for the one past the last.
    #[inline(always)]
    fn start(&self, supply: &impl Supply, document: u64) -> Result<u64> {
        if document == 0 || document == self.documents() {
            return Ok(if document == 0 { 0 } else { self.tokens() });
        }
        let start = match &self.selection {
            None => self.table.start(supply, self.documents.start + document)?,
            Some(selection) => selection.start(supply, self.documents.start + document)?,
        };
        let is_own = (self.tokens.start..=self.tokens.end).contains(&start);
        if is_own {
            Ok(start - self.tokens.start)
        } else {
            Err(self.blame(document, Part::outside))
        }
    }

    /// The error for a document whose offsets cannot be right.
    #[cold]
    fn blame(&self, document: u64, in_part: fn(&Part, u64) -> Error) -> Error {
        if let Some(selection) = &self.selection {
            return selection.damaged(self.documents.start + document);
        }
        let (part, within) = self.table.find(self.documents.start + document);
        in_part(&self.table.parts[part], within)
    }

    /// A document's number among those of all the parts.
    #[inline(always)]
    fn number_in_parts(&self, supply: &impl Supply, document: u64) -> Result<u64> {
        let own = self.documents.start + document;
        self.selection.as_ref().map_or(Ok(own), |it| it.number(supply, own, self.table.documents()))
    }

    /// The part that holds a document, and the document's number there.
    #[inline(always)]
    pub fn origin(&self, supply: &impl Supply, document: u64) -> Result<(usize, u64)> {
        check_bound("document", document, self.documents())?;
        Ok(self.table.find(self.number_in_parts(supply, document)?))
    }

    /// The part that holds a token, and the token's number there.
    fn locate_token(&self, supply: &impl Supply, token: u64) -> Result<(usize, u64)> {
        if self.selection.is_none() {
            return Ok(self.table.find_token(self.tokens.start + token));
        }
        let (document, before) = self.document_at(supply, token, None)?;
        let (part, tokens) = self.locate(supply, document)?;
        Ok((part, tokens.start + (token - before)))
    }

    /// The document that holds a token, and the tokens before it. It reads only the token's part,
    /// and looks first at the document `hint`.
    fn document_at(
        &self,
        supply: &impl Supply,
        token: u64,
        hint: Option<u64>,
    ) -> Result<(u64, u64)> {
        if self.selection.is_some() {
            let all = (self.documents(), self.tokens());
            return last_at_most(token, all, hint, |document| self.start(supply, document));
        }
        let (at, token_within) = self.table.find_token(self.tokens.start + token);
        let part = &self.table.parts[at];
        let hint = hint.filter(|&hint| hint < self.documents());
        let hint = hint.map(|hint| self.table.find(self.documents.start + hint));
        let hint = hint.and_then(|(own, within)| (own == at).then_some(within));
        let within = part.document_at(supply, token_within, hint)?;
        let document = (self.table.before[at].0 + within).wrapping_sub(self.table.skipped[at].0);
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
        if let Some(selection) = &self.selection {
            return selection.prefetch(supply, self.documents.start + document);
        }
        let (part, within) = self.table.find(self.documents.start + document);
        self.table.parts[part].prefetch(supply, within);
    }

    /// Prepares for [`Corpus::locate`].
    fn prefetch_length(&self, supply: &impl Supply, document: u64) {
        let Ok((part, within)) = self.origin(supply, document) else { return };
        if self.selection.is_some() {
            self.table.parts[part].prefetch(supply, within);
        }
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
        self.blame(start, Part::backwards)
    }

    /// The part that holds a document, and its tokens there, once its offsets have been checked.
    pub fn locate(&self, supply: &impl Supply, document: u64) -> Result<(usize, Range<u64>)> {
        let (at, within) = self.origin(supply, document)?;
        let part = &self.table.parts[at];
        part.check(supply, within)?;
        let Range { start, end } = self.extent(supply, document..document + 1)?;
        let tokens = match self.selection {
            Some(_) => part.extent(supply, within..within + 1)?,
            None => {
                let first = self.tokens.start + start + self.table.skipped[at].1;
                let first = first.saturating_sub(self.table.before[at].1);
                first..part.tokens.len.min(first + (end - start))
            }
        };
        let fits = tokens.end.checked_sub(tokens.start) == Some(end - start);
        if fits { Ok((at, tokens)) } else { Err(self.blame(document, Part::outside)) }
    }
}
