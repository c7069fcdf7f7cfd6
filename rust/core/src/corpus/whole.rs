//! Packing that cuts no document that fits, from one pass over the lengths.
//!
//! Best-fit decreasing decides which lengths share a row, once. Each lap then deals the documents
//! of each length to that length's slots anew. `docs/orders.md` is the specification.

use std::collections::BTreeMap;

use super::slots::Slots;
use super::{MAX_PACKED_LEN, Span};
use crate::error::{check_range, reserve};
use crate::key::{Key, Purpose};
use crate::{Permutation, Poll, Result};

const DOCUMENTS_PER_BLOCK: usize = 64;
const DOCUMENTS_PER_POLL: usize = 1 << 22;

/// What becomes of a document that is longer than a row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Overlong {
    Split,
    Truncate,
    Drop,
}

/// How a document is divided: into full rows, and then a last piece, which is packed.
#[derive(Clone, Copy)]
struct Cutter {
    seq_len: u32,
    too_long: Overlong,
}

impl Cutter {
    /// The number of full rows, and the last piece's length, which is 0 if there is none.
    #[inline(always)]
    fn cut(self, length: u32) -> (u32, u32) {
        match self.too_long {
            _ if length <= self.seq_len => (0, length),
            Overlong::Split => ((length - 1) / self.seq_len, (length - 1) % self.seq_len + 1),
            Overlong::Truncate => (0, self.seq_len),
            Overlong::Drop => (0, 0),
        }
    }

    fn full_rows(self, lengths: &[u32]) -> u64 {
        lengths.iter().map(|&length| u64::from(self.cut(length).0)).sum()
    }
}

/// It holds 8 bytes a document.
pub struct Whole {
    cutter: Cutter,
    lengths: Vec<u32>,
    /// The documents by their last piece's length, and then by their numbers.
    by_length: Vec<u32>,
    /// Where each length starts in that, and then where the last one ends.
    starts: Vec<u32>,
    /// The full rows before each block of documents, and then in all. Those rows come first.
    full_rows_before: Vec<u64>,
    slots: Slots,
}

impl Whole {
    pub fn new(given: &[u32], seq_len: u64, too_long: Overlong, poll: Poll) -> Result<Self> {
        check_range("seq_len", seq_len, 1, MAX_PACKED_LEN)?;
        check_range("the number of documents", given.len() as u64, 0, u32::MAX.into())?;
        let cutter = Cutter { seq_len: seq_len as u32, too_long };
        let (mut lengths, mut by_length) =
            (reserve(given.len() as u64)?, reserve(given.len() as u64)?);
        lengths.extend_from_slice(given);
        by_length.resize(given.len(), 0);

        // A counting sort. Each count lies two places on, so that filling leaves the starts.
        let longest = given.iter().max().map_or(0, |&longest| longest.min(cutter.seq_len));
        let mut starts = vec![0u32; longest as usize + 3];
        given.iter().for_each(|&length| starts[cutter.cut(length).1 as usize + 2] += 1);
        let counts = (1..=longest).rev().map(|len| (len, starts[len as usize + 2].into()));
        let slots = Slots::new(counts, cutter.seq_len);
        (1..starts.len()).for_each(|at| starts[at] += starts[at - 1]);
        for (document, &length) in given.iter().enumerate() {
            if document % DOCUMENTS_PER_POLL == 0 {
                poll()?;
            }
            let next = &mut starts[cutter.cut(length).1 as usize + 1];
            by_length[*next as usize] = document as u32;
            *next += 1;
        }

        let mut full_rows_before = reserve(given.len().div_ceil(DOCUMENTS_PER_BLOCK) as u64 + 1)?;
        let mut full_rows = 0;
        for block in given.chunks(DOCUMENTS_PER_BLOCK) {
            full_rows_before.push(full_rows);
            full_rows += cutter.full_rows(block);
        }
        full_rows_before.push(full_rows);
        Ok(Self { cutter, lengths, by_length, starts, full_rows_before, slots })
    }

    /// The rows for so many documents of each length, if those that are too long are split.
    pub fn count_of(counts: &BTreeMap<u32, u64>, seq_len: u64) -> Result<u64> {
        check_range("seq_len", seq_len, 1, MAX_PACKED_LEN)?;
        let cutter = Cutter { seq_len: seq_len as u32, too_long: Overlong::Split };
        let (mut full_rows, mut pieces) = (0, BTreeMap::new());
        for (&length, &count) in counts.range(1..) {
            let (full, last) = cutter.cut(length);
            full_rows += u64::from(full) * count;
            *pieces.entry(last).or_default() += count;
        }
        Ok(full_rows + Slots::new(pieces.into_iter().rev(), cutter.seq_len).rows())
    }

    pub(super) fn lengths(&self) -> &[u32] {
        &self.lengths
    }

    fn full_rows(&self) -> u64 {
        self.full_rows_before[self.full_rows_before.len() - 1]
    }

    pub(super) fn count(&self) -> u64 {
        self.full_rows() + self.slots.rows()
    }

    fn of_length(&self, length: u32) -> &[u32] {
        let ends = &self.starts[length as usize..];
        &self.by_length[ends[0] as usize..ends[1] as usize]
    }

    /// From an index to a row. Rows are made longest first, which no reader should see.
    fn row_order(&self, key: Key) -> Permutation {
        Permutation::keyed(self.count(), key.with(0))
    }

    /// From a slot to a place among the documents of its length.
    fn deal(&self, key: Key, length: u32) -> Permutation {
        Permutation::keyed(self.of_length(length).len() as u64, key.with(length.into()))
    }

    pub(super) fn spans(&self, index: u64, (seed, lap): (u64, u64)) -> Vec<Span> {
        let key = Key::new(Purpose::WholeDocuments, seed).with(lap);
        let row = self.row_order(key).at(index);
        let Some(row) = row.checked_sub(self.full_rows()) else { return vec![self.full_row(row)] };
        let mut spans = Vec::with_capacity(16);
        for (length, slots) in self.slots.of_row(row) {
            let (deal, documents) = (self.deal(key, length), self.of_length(length));
            spans.extend(slots.rev().map(|slot| {
                let document = documents[deal.at(slot) as usize].into();
                Span { document, start: 0, stop: length.into() }
            }));
        }
        // In a loop of its own, so that the misses of the CPU's cache overlap.
        for span in spans.iter_mut().filter(|_| self.full_rows() > 0) {
            let (full_rows, _) = self.cutter.cut(self.lengths[span.document as usize]);
            span.start = u64::from(full_rows * self.cutter.seq_len);
            span.stop += span.start;
        }
        spans.reverse();
        spans
    }

    fn full_row(&self, row: u64) -> Span {
        let block = self.full_rows_before.partition_point(|&before| before <= row) - 1;
        let (mut document, mut piece) =
            (block * DOCUMENTS_PER_BLOCK, row - self.full_rows_before[block]);
        while let Some(later) = piece.checked_sub(self.cutter.cut(self.lengths[document]).0.into())
        {
            (document, piece) = (document + 1, later);
        }
        let len = u64::from(self.cutter.seq_len);
        Span { document: document as u64, start: piece * len, stop: (piece + 1) * len }
    }

    /// The indices of the rows that hold a document.
    pub(super) fn holding(&self, document: u64, (seed, lap): (u64, u64)) -> Vec<u64> {
        let key = Key::new(Purpose::WholeDocuments, seed).with(lap);
        let (block, at) = (document as usize / DOCUMENTS_PER_BLOCK, document as usize);
        let earlier = &self.lengths[block * DOCUMENTS_PER_BLOCK..at];
        let first = self.full_rows_before[block] + self.cutter.full_rows(earlier);
        let (full_rows, length) = self.cutter.cut(self.lengths[at]);
        let mut rows: Vec<u64> = (first..first + u64::from(full_rows)).collect();
        if length > 0 {
            let place = self.of_length(length).partition_point(|&other| (other as usize) < at);
            let slot = self.deal(key, length).inverse().at(place as u64);
            rows.push(self.full_rows() + self.slots.row_of(length, slot));
        }
        self.row_order(key).inverse().map(&mut rows);
        rows
    }
}
