//! Best-fit packing with no pass: the rows are budgeted, and not counted.
//!
//! A *window* is a stretch of the tape that is a little shorter than so many rows. Its documents go
//! into exactly those rows, longest first, each into the fullest row with room. What is left over
//! fits the gaps in pieces. A row costs one window's packing. `docs/orders.md` is the specification.

use std::collections::BinaryHeap;
use std::ops::Range;

use super::supply::Supply;
use super::tape::Tape;
use super::{Corpus, Span};
use crate::Result;

/// Each end of a window cuts a document, and each of its documents costs as much time as writing
/// some tokens does. So a window has a document for every 16 tokens of a row, and at least 256.
const TOKENS_PER_DOCUMENT: u128 = 16;
const MIN_DOCUMENTS: u128 = 256;
const MIN_ROWS: u128 = 4;
const ROW_BITS: u32 = 7;
const MAX_ROWS: usize = 1 << ROW_BITS;
/// One place in so many is spare. That is less than a row in a window, so no row is empty.
const PLACES_PER_SPARE: u64 = 200;
/// A row's room and its number then fit 32 bits, with one to spare.
pub const MAX_PACKED_LEN: u64 = (1 << (31 - ROW_BITS)) - 1;

pub(super) struct BestFit {
    seq_len: u64,
    /// Of each window but the last, which has the rest of the tape.
    rows: u64,
    tokens: u64,
    total: u64,
}

impl BestFit {
    /// For a corpus that has tokens.
    pub fn new(corpus: &Corpus, seq_len: u64) -> Self {
        let (len, total) = (u128::from(seq_len), corpus.tokens());
        let wanted = len.max(MIN_DOCUMENTS * TOKENS_PER_DOCUMENT) * u128::from(total);
        let rows = wanted.div_ceil(TOKENS_PER_DOCUMENT * len * u128::from(corpus.documents()));
        let rows = rows.clamp(MIN_ROWS, MAX_ROWS as u128) as u64;
        let tokens = rows * seq_len - rows * seq_len / PLACES_PER_SPARE;
        Self { seq_len, rows, tokens, total }
    }

    pub fn count(&self) -> u64 {
        self.total / self.tokens * self.rows + (self.total % self.tokens).div_ceil(self.seq_len)
    }

    pub fn spans(&self, tape: &Tape, supply: &impl Supply, index: u64) -> Result<Vec<Span>> {
        let mut spans = Vec::with_capacity(16);
        self.pack(tape, supply, index / self.rows, |row, span| {
            if row == index {
                spans.push(span);
            }
        })?;
        Ok(spans)
    }

    /// The rows that hold a document, which lies at these places of the tape.
    pub fn holding(
        &self,
        tape: &Tape,
        supply: &impl Supply,
        document: u64,
        places: Range<u64>,
    ) -> Result<Vec<u64>> {
        let mut rows = Vec::new();
        for window in places.start / self.tokens..places.end.div_ceil(self.tokens) {
            self.pack(tape, supply, window, |row, span| {
                rows.extend((span.document == document).then_some(row));
            })?;
        }
        Ok(rows)
    }

    /// Calls `put` with each piece of a window and its row, in the order of each row's pieces.
    fn pack(
        &self,
        tape: &Tape,
        supply: &impl Supply,
        window: u64,
        mut put: impl FnMut(u64, Span),
    ) -> Result<()> {
        let (place, len) = (window * self.tokens, self.seq_len);
        let tokens = self.tokens.min(self.total - place);
        let mut spans = tape.read(supply, place, tokens)?;
        let mut rows = window * self.rows..window * self.rows + tokens.div_ceil(len);
        let mut by_length = Vec::with_capacity(spans.len());
        for (at, span) in (0..).zip(&mut spans) {
            while span.len() >= len {
                put(rows.start, span.split_off(len));
                rows.start += 1;
            }
            by_length.extend((span.len() > 0).then_some((len - span.len()) << 32 | at));
        }
        by_length.sort_unstable();
        let longest_first = by_length.iter().map(|&key| spans[key as u32 as usize]);
        let count = (rows.end - rows.start) as u32;
        fit(longest_first, count, len as u32, |row, span| put(rows.start + u64::from(row), span));
        Ok(())
    }
}

/// Puts spans into empty rows, which have room for them all in pieces.
#[inline(always)]
fn fit(
    longest_first: impl Iterator<Item = Span>,
    rows: u32,
    len: u32,
    mut put: impl FnMut(u32, Span),
) {
    const ROW: u32 = MAX_ROWS as u32 - 1;
    // A row is its room and then its number, so the least is the first of the fullest. Those with
    // room for the present span are in falling order. The others wait for a shorter span.
    let mut roomy: Vec<u32> = (0..rows).rev().map(|row| len << ROW_BITS | row).collect();
    let (mut waiting, mut left_over) = (BinaryHeap::with_capacity(roomy.len()), Vec::new());
    for span in longest_first {
        let need = (span.len() as u32) << ROW_BITS;
        while waiting.peek().is_some_and(|&row| row >= need) {
            roomy.extend(waiting.pop());
        }
        let Some(row) = roomy.last_mut() else {
            left_over.push(span);
            continue;
        };
        *row -= need;
        put(*row & ROW, span);
        waiting.extend(roomy.pop_if(|row| *row < need));
    }
    if left_over.is_empty() {
        return;
    }
    roomy.extend(waiting);
    roomy.sort_unstable_by_key(|row| row ^ ROW);
    let (mut row, mut room) = (0, 0);
    for mut span in left_over {
        while span.len() > 0 {
            if room == 0 {
                let gap = roomy.pop().expect("the rows are longer than the window");
                (row, room) = (gap & ROW, u64::from(gap >> ROW_BITS));
            }
            let piece = span.split_off(room.min(span.len()));
            room -= piece.len();
            put(row, piece);
        }
    }
}
