//! The tape: a corpus's documents end to end, in a new order each lap, with no table.
//!
//! The documents are cut into m strands, each turned by a keyed amount. Row g is the g-th document
//! of every strand, in a keyed order. So the tokens before a row are a sum of m differences of the
//! stored offsets, and a search finds the row that holds a place. It costs O(m log log n) on most
//! corpora and O(m log n) at worst. `docs/orders.md` is the specification.

use std::hint::select_unpredictable;
use std::ops::Range;

use super::Corpus;
use super::search::{Hints, last_at_most};
use super::supply::{Supply, together};
use crate::key::{Key, Purpose};
use crate::{Permutation, Result};

/// With four strands for each document in a sequence, a document seldom shares its sequence with
/// a neighbour on disk, and the search costs in proportion to the copying.
const STRANDS_PER_DOCUMENT: u128 = 4;
const MIN_STRANDS: u128 = 32;
const MAX_STRANDS: u128 = 4096;
/// The offsets of rows this close mostly share their cache lines.
const NEAR_ROWS: u64 = 2;

/// What changes from lap to lap, and the seed that decides it.
#[derive(Clone, Copy, Debug)]
pub enum Shuffle {
    Nothing,
    /// The documents keep their stored order, and only the tape's start moves.
    Cuts(u64),
    Documents(u64),
}

/// Tokens `start..stop` of a document.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub document: u64,
    pub start: u64,
    pub stop: u64,
}

impl Span {
    pub(super) fn len(self) -> u64 {
        self.stop - self.start
    }

    /// Takes its first tokens away, and returns them.
    pub(super) fn split_off(&mut self, len: u64) -> Self {
        self.start += len;
        Self { start: self.start - len, stop: self.start, ..*self }
    }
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
    fn tokens_before(&self, row: u64, corpus: &Corpus, supply: &impl Supply) -> Result<u64> {
        // Whether a strand has wrapped is a coin toss, so nothing here branches on it.
        let wrapped = self.pivot + row > self.documents.end;
        let document = self.pivot + row - select_unpredictable(wrapped, self.len(), 0);
        let lowest = select_unpredictable(wrapped, self.tokens.start, self.pivot_token);
        let highest = select_unpredictable(wrapped, self.pivot_token, self.tokens.end);
        let earlier = select_unpredictable(wrapped, self.tokens.end - self.pivot_token, 0);
        let start = corpus.start(supply, document)?;
        if (lowest..=highest).contains(&start) {
            return Ok(earlier + (start - lowest));
        }
        let Range { start: first, end } = self.documents;
        let (first, end) = if wrapped { (first, self.pivot) } else { (self.pivot, end) };
        Err(corpus.backwards(supply, if start < lowest { first..document } else { document..end }))
    }
}

/// One lap's tape, over a corpus that has tokens.
pub(super) struct Tape {
    corpus: Corpus,
    strands: Vec<Strand>,
    /// Whether the rows are the documents as they are stored.
    is_in_order: bool,
    hints: Hints,
    row_key: Key,
    /// Place 0 is this many tokens into the rows.
    shift: u64,
}

impl Tape {
    pub fn new(
        corpus: &Corpus,
        supply: &impl Supply,
        seq_len: u64,
        shuffle: Shuffle,
        lap: u64,
    ) -> Result<Self> {
        let (seed, mixed) = match shuffle {
            Shuffle::Nothing => (None, false),
            Shuffle::Cuts(seed) => (Some(seed), false),
            Shuffle::Documents(seed) => (Some(seed), corpus.indexed),
        };
        let key = Key::new(Purpose::Tape, seed.unwrap_or(0)).with(lap);
        let documents = corpus.documents();
        let count = if mixed { Self::strands(corpus, seq_len) } else { 1 };
        let (short, longer, turn_key) = (documents / count, documents % count, key.with(1));
        let mut strands = Vec::with_capacity(count as usize);
        together(0..count, |strand| {
            let (first, len) =
                (strand * short + strand.min(longer), short + u64::from(strand < longer));
            let pivot = first + if mixed { turn_key.with(strand).below(len) } else { 0 };
            let later = corpus.extent(supply, pivot..first + len);
            let (earlier, later) = (corpus.extent(supply, first..pivot)?, later?);
            let (documents, tokens) = (first..first + len, earlier.start..later.end);
            strands.push(Strand { documents, pivot, tokens, pivot_token: later.start });
            Ok(())
        })?;
        let shift = seed.map_or(0, |_| key.with(0).below(corpus.tokens()));
        let (corpus, row_key) = (corpus.clone(), key.with(2));
        let hints = Hints::new(strands[0].len(), corpus.tokens());
        Ok(Self { corpus, strands, is_in_order: !mixed, hints, row_key, shift })
    }

    /// How many a tape has whose documents are shuffled.
    pub fn strands(corpus: &Corpus, seq_len: u64) -> u64 {
        let wanted = (u128::from(seq_len) * u128::from(corpus.documents()))
            .saturating_mul(STRANDS_PER_DOCUMENT)
            / u128::from(corpus.tokens());
        corpus.documents().min(wanted.clamp(MIN_STRANDS, MAX_STRANDS) as u64)
    }

    /// For a row that exists.
    fn tokens_before(&self, supply: &impl Supply, row: u64) -> Result<u64> {
        let mut tokens = 0;
        together(&self.strands, |strand| {
            tokens += strand.tokens_before(row, &self.corpus, supply)?;
            Ok(())
        })?;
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
    fn find_row(&self, supply: &impl Supply, token: u64) -> Result<(u64, u64)> {
        self.corpus.table.sweep(supply);
        if self.is_in_order {
            let found = self.corpus.document_at(supply, token, self.hints.near(token))?;
            self.hints.learn(token, found.0);
            return Ok(found);
        }
        let (mut latest, hint) = (None, Some(self.hints.guess(token)));
        let found =
            last_at_most(token, (self.strands[0].len(), self.corpus.tokens()), hint, |row| {
                if latest.replace(row).is_none_or(|latest| row.abs_diff(latest) > NEAR_ROWS) {
                    for strand in &self.strands {
                        self.corpus.prefetch(supply, strand.document(row));
                    }
                }
                self.tokens_before(supply, row)
            })?;
        self.hints.learn(token, found.0);
        Ok(found)
    }

    /// Misses at once the offsets of about so many tokens from a row on. Found one by one, each
    /// would take a request's time, and the whole work again.
    #[cold]
    fn ask_ahead(&self, supply: &impl Supply, row: u64, tokens: u64) {
        let all = self.strands[0].len();
        let rows = (tokens as f64 * all as f64 / self.corpus.tokens() as f64) as u64;
        for row in row..=all.min(row + 1 + rows) {
            for strand in self.strands.iter().filter(|strand| row <= strand.len()) {
                let _ = strand.tokens_before(row, &self.corpus, supply);
            }
        }
    }

    /// The spans of `len` tokens from a place.
    pub fn read(&self, supply: &impl Supply, place: u64, len: u64) -> Result<Vec<Span>> {
        let total = self.corpus.tokens();
        let expected = len as f64 * self.corpus.documents() as f64 / total as f64;
        let mut spans = Vec::with_capacity(16 + (expected as usize).min(1 << 16) * 5 / 4);
        let (mut token, mut left) = ((place + self.shift) % total, len);
        let (mut row, mut before) = self.find_row(supply, token)?;
        let mut documents = Vec::new();
        loop {
            let row_start = before;
            self.row(row, &mut documents);
            for &document in &documents {
                let extent = self.corpus.extent(supply, document..document + 1);
                let extent = extent.inspect_err(|_| self.ask_ahead(supply, row, left))?;
                let after = before + (extent.end - extent.start);
                if token < after {
                    let (start, taken) = (token - before, left.min(after - token));
                    spans.push(Span { document, start, stop: start + taken });
                    (token, left) = (token + taken, left - taken);
                    if left == 0 {
                        return Ok(spans);
                    }
                }
                before = after;
            }
            // An empty row may be the first of millions, so search past it.
            (row, before) = if token >= total || before == row_start {
                token %= total;
                self.find_row(supply, token)?
            } else {
                (row + 1, before)
            };
        }
    }

    /// The places that hold a document. The tape may start inside it.
    pub fn places_of(&self, supply: &impl Supply, document: u64) -> Result<Vec<Range<u64>>> {
        let (tokens, total) = (self.corpus.locate(supply, document)?.1, self.corpus.tokens());
        let start = self.place_of(supply, document)?;
        let end = start + (tokens.end - tokens.start);
        let stretches = [0..end.saturating_sub(total), start..end.min(total)];
        Ok(stretches.into_iter().filter(|places| !places.is_empty()).collect())
    }

    /// The place of a document's first token.
    fn place_of(&self, supply: &impl Supply, document: u64) -> Result<u64> {
        let strand = &self.strands[self.strands.partition_point(|s| s.documents.end <= document)];
        let row = (document + strand.len() - strand.pivot) % strand.len();
        let (mut token, mut documents) = (self.tokens_before(supply, row)?, Vec::new());
        self.row(row, &mut documents);
        for &earlier in documents.iter().take_while(|&&other| other != document) {
            let extent = self.corpus.extent(supply, earlier..earlier + 1)?;
            token += extent.end - extent.start;
        }
        Ok((token + self.corpus.tokens() - self.shift) % self.corpus.tokens())
    }
}
