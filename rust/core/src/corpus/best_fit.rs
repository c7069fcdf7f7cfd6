//! Best-fit packing with no pass: the rows are budgeted, and not counted.
//!
//! A *window* is a stretch of the tape that is a little shorter than so many rows. Its documents go
//! into exactly those rows, longest first, each into the fullest row with room. What is left over
//! fits the gaps in pieces. A row costs one window's packing. `docs/orders.md` is the specification.

use std::ops::Range;

use super::supply::Supply;
use super::tape::Tape;
use super::{Corpus, Span};
use crate::Result;
use crate::backend::{Backend, Kernel, Lanes};

/// Each end of a window cuts a document, and each of its documents costs as much time as writing
/// some tokens does. So a window has a document for every 16 tokens of a row, and at least 256.
const TOKENS_PER_DOCUMENT: u128 = 16;
const MIN_DOCUMENTS: u128 = 256;
const MIN_ROWS: u128 = 4;
const ROW_BITS: u32 = 7;
const MAX_ROWS: usize = 1 << ROW_BITS;
/// One place in so many is spare. That is less than a row in a window, so no row is empty.
const PLACES_PER_SPARE: u64 = 200;
/// A row's room and its number then fit 31 bits.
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
        Backend::active().run(Packing { spans: &spans, by_length: &by_length, rows, len, put });
        Ok(())
    }
}

/// A kernel only so that its search is compiled for the widest vectors.
struct Packing<'a, Put> {
    spans: &'a [Span],
    /// Each span's number is in the low 32 bits.
    by_length: &'a [u64],
    rows: Range<u64>,
    len: u64,
    put: Put,
}

impl<Put: FnMut(u64, Span)> Kernel for Packing<'_, Put> {
    #[inline(always)]
    fn run<const N: usize, L: Lanes>(self, _: L) {
        match self.rows.end - self.rows.start {
            0..=16 => self.among::<16>(),
            17..=48 => self.among::<48>(),
            _ => self.among::<MAX_ROWS>(),
        }
    }
}

impl<Put: FnMut(u64, Span)> Packing<'_, Put> {
    #[inline(always)]
    fn among<const ROWS: usize>(mut self) {
        const ROW: u32 = MAX_ROWS as u32 - 1;
        // Each is a row's room and then its number, so the least is the first of the fullest.
        let mut rooms = [0u32; ROWS];
        for (room, row) in rooms.iter_mut().zip(0..(self.rows.end - self.rows.start) as u32) {
            *room = (self.len as u32) << ROW_BITS | row;
        }
        let mut left_over = Vec::new();
        for &key in self.by_length {
            let span = self.spans[key as u32 as usize];
            let need = (span.len() as u32) << ROW_BITS;
            // A row with too little room wraps round to the top.
            let after = rooms.iter().fold(u32::MAX, |min, room| min.min(room.wrapping_sub(need)));
            if after > i32::MAX as u32 {
                left_over.push(span);
                continue;
            }
            // Not by its index: the next search would have to wait for that store.
            for room in &mut rooms {
                *room = if *room == after + need { after } else { *room };
            }
            (self.put)(self.rows.start + u64::from(after & ROW), span);
        }
        rooms.sort_unstable_by_key(|room| !room ^ ROW);
        let mut gaps = rooms.iter().map(|room| (room & ROW, u64::from(room >> ROW_BITS)));
        let (mut row, mut room) = (0, 0);
        for mut span in left_over {
            while span.len() > 0 {
                if room == 0 {
                    (row, room) = gaps.next().expect("the rows are longer than the window");
                }
                let piece = span.split_off(room.min(span.len()));
                room -= piece.len();
                (self.put)(self.rows.start + u64::from(row), piece);
            }
        }
    }
}
