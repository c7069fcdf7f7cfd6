//! The tape: a corpus's documents end to end, in a new order each lap, with no table.
//!
//! The documents are cut into m strands, each turned by a keyed amount. Row g is the g-th document
//! of every strand, in a keyed order. So the tokens before a row are a sum of m differences of the
//! stored offsets, and a search finds the row that holds a place. It costs O(m log log n) on most
//! corpora and O(m log n) at worst. `docs/orders.md` is the specification.

use std::hint::select_unpredictable;
use std::ops::Range;

use super::Corpus;
use crate::key::{Key, Purpose};
use crate::{Permutation, Result};

/// With four strands for each document in a sequence, a document seldom shares its sequence with
/// a neighbour on disk, and the search costs in proportion to the copying.
const STRANDS_PER_DOCUMENT: u128 = 4;
const MIN_STRANDS: u128 = 32;
const MAX_STRANDS: u128 = 4096;
/// After these, every other probe bisects.
const FREE_PROBES: u32 = 8;
/// The offsets of rows this close mostly share their cache lines.
const NEAR_ROWS: u64 = 2;

/// Tokens `start..stop` of a document.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub document: u64,
    pub start: u64,
    pub stop: u64,
}

/// Consecutive documents, read from `pivot` to the end and then from the start.
struct Strand {
    documents: Range<u64>,
    pivot: u64,
    tokens: Range<u64>,
    pivot_token: u64,
}

impl Strand {
    fn len(&self) -> u64 {
        self.documents.end - self.documents.start
    }

    fn document(&self, row: u64) -> u64 {
        let document = self.pivot + row;
        document - select_unpredictable(document < self.documents.end, 0, self.len())
    }

    /// For a row up to the strand's length.
    #[inline(always)]
    fn tokens_before(&self, row: u64, corpus: &Corpus) -> Result<u64> {
        // Whether a strand has wrapped is a coin toss, so nothing here branches on it.
        let wrapped = self.pivot + row > self.documents.end;
        let document = self.pivot + row - select_unpredictable(wrapped, self.len(), 0);
        let lowest = select_unpredictable(wrapped, self.tokens.start, self.pivot_token);
        let highest = select_unpredictable(wrapped, self.pivot_token, self.tokens.end);
        let earlier = select_unpredictable(wrapped, self.tokens.end - self.pivot_token, 0);
        let start = corpus.start(document)?;
        if (lowest..=highest).contains(&start) {
            return Ok(earlier + (start - lowest));
        }
        let Range { start: first, end } = self.documents;
        let (first, end) = if wrapped { (first, self.pivot) } else { (self.pivot, end) };
        Err(corpus.backwards(if start < lowest { first..document } else { document..end }))
    }
}

/// One lap's tape, over a corpus that has tokens.
pub(super) struct Tape<'a> {
    corpus: &'a Corpus,
    strands: Vec<Strand>,
    row_key: Key,
    /// Place 0 is this many tokens into the rows.
    shift: u64,
}

impl<'a> Tape<'a> {
    /// Without a seed, the tape is the corpus as it is stored.
    pub fn new(corpus: &'a Corpus, seq_len: u64, seed: Option<u64>, lap: u64) -> Result<Self> {
        let key = Key::new(Purpose::Tape, seed.unwrap_or(0)).with(lap);
        let (documents, mixed) = (corpus.documents(), seed.is_some() && corpus.indexed);
        let wanted = (u128::from(seq_len) * u128::from(documents))
            .saturating_mul(STRANDS_PER_DOCUMENT)
            / u128::from(corpus.tokens());
        let count =
            if mixed { documents.min(wanted.clamp(MIN_STRANDS, MAX_STRANDS) as u64) } else { 1 };
        let (short, longer, turn_key) = (documents / count, documents % count, key.with(1));
        let mut strands = Vec::with_capacity(count as usize);
        let (mut first, mut first_token) = (0, 0);
        for strand in 0..count {
            let len = short + u64::from(strand < longer);
            let pivot = first + if mixed { turn_key.with(strand).below(len) } else { 0 };
            let end = first + len;
            let Range { start: pivot_token, end: end_token } = corpus.extent(pivot..end)?;
            if pivot_token < first_token {
                return Err(corpus.backwards(first..pivot));
            }
            let (documents, tokens) = (first..end, first_token..end_token);
            strands.push(Strand { documents, pivot, tokens, pivot_token });
            (first, first_token) = (end, end_token);
        }
        let shift = seed.map_or(0, |_| key.with(0).below(corpus.tokens()));
        Ok(Self { corpus, strands, row_key: key.with(2), shift })
    }

    /// For a row that exists.
    fn tokens_before(&self, row: u64) -> Result<u64> {
        let mut tokens = 0;
        for strand in &self.strands {
            tokens += strand.tokens_before(row, self.corpus)?;
        }
        Ok(tokens)
    }

    /// Replaces `documents` with a row's.
    fn row(&self, row: u64, documents: &mut Vec<u64>) {
        let width = self.strands.partition_point(|strand| row < strand.len()) as u64;
        documents.clear();
        documents.extend(0..width);
        if width > 1 {
            Permutation::keyed(width, self.row_key.with(row)).map(documents);
        }
        documents.iter_mut().for_each(|at| *at = self.strands[*at as usize].document(row));
    }

    /// The row that holds a token of the unshifted tape, and the tokens before that row.
    fn find_row(&self, token: u64) -> Result<(u64, u64)> {
        let (mut low, mut high) = ((0, 0), (self.strands[0].len(), self.corpus.tokens()));
        let (mut older, mut newer) = (high, low);
        let mut probes = 0;
        while high.0 - low.0 > 1 {
            // The secant through the last two probes. Its rounding decides only the speed.
            let rows_a_token =
                (newer.0 as f64 - older.0 as f64) / (newer.1 as f64 - older.1 as f64);
            let guess = newer.0 as f64 + (token as f64 - newer.1 as f64) * rows_a_token;
            let bisect = !guess.is_finite() || (probes >= FREE_PROBES && probes % 2 == 0);
            let row = if bisect { low.0.midpoint(high.0) } else { guess as u64 };
            let row = row.clamp(low.0 + 1, high.0 - 1);
            if probes == 0 || row.abs_diff(newer.0) > NEAR_ROWS {
                self.strands.iter().for_each(|strand| self.corpus.prefetch(strand.document(row)));
            }
            (older, newer) = (newer, (row, self.tokens_before(row)?));
            *(if newer.1 <= token { &mut low } else { &mut high }) = newer;
            probes += 1;
        }
        Ok(low)
    }

    /// Replaces `spans` with those of `len` tokens from a place.
    pub fn read(&self, place: u64, len: u64, spans: &mut Vec<Span>) -> Result<()> {
        spans.clear();
        let total = self.corpus.tokens();
        let (mut token, mut left) = ((place + self.shift) % total, len);
        let (mut row, mut before) = self.find_row(token)?;
        let mut documents = Vec::new();
        loop {
            let row_start = before;
            self.row(row, &mut documents);
            for &document in &documents {
                let extent = self.corpus.extent(document..document + 1)?;
                let after = before + (extent.end - extent.start);
                if token < after {
                    let (start, taken) = (token - before, left.min(after - token));
                    self.corpus.prefetch_length(document);
                    spans.push(Span { document, start, stop: start + taken });
                    (token, left) = (token + taken, left - taken);
                    if left == 0 {
                        return Ok(());
                    }
                }
                before = after;
            }
            // An empty row may be the first of millions, so search past it.
            (row, before) = if token >= total || before == row_start {
                token %= total;
                self.find_row(token)?
            } else {
                (row + 1, before)
            };
        }
    }

    /// The place of a document's first token.
    pub fn place_of(&self, document: u64) -> Result<u64> {
        let strand = &self.strands[self.strands.partition_point(|s| s.documents.end <= document)];
        let row = (document + strand.len() - strand.pivot) % strand.len();
        let (mut token, mut documents) = (self.tokens_before(row)?, Vec::new());
        self.row(row, &mut documents);
        for &earlier in documents.iter().take_while(|&&other| other != document) {
            let extent = self.corpus.extent(earlier..earlier + 1)?;
            token += extent.end - extent.start;
        }
        Ok((token + self.corpus.tokens() - self.shift) % self.corpus.tokens())
    }
}
