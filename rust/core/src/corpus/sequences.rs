//! Sequences: windows on a lap's tape, and the arrays that a model takes.

use std::ops::Range;

use super::tape::Tape;
use super::{Corpus, Span};
use crate::error::{check_bound, check_range, reserve};
use crate::{Poll, Result};

/// The target that torch's cross-entropy skips.
const IGNORED: i64 = -100;

/// What decides positions and ignored targets. None of it moves a token.
#[derive(Default)]
pub struct Marks {
    pub isolate_documents: bool,
    /// A token that ends a document.
    pub eos: Option<i64>,
    /// A token that starts one.
    pub bos: Option<i64>,
    /// Documents whose tokens are not targets, in ascending order.
    pub excluded: Vec<u64>,
}

/// One sequence's arrays, each as long as the sequence.
pub struct Row<'a> {
    pub inputs: &'a mut [i64],
    pub targets: &'a mut [i64],
    pub positions: &'a mut [i64],
    pub labels: Labels<'a>,
}

/// The fourth array that some models take.
pub enum Labels<'a> {
    None,
    /// The targets one place later, for a model that shifts its labels itself.
    Unshifted(&'a mut [i64]),
    /// 0 for a target that is ignored, and 1 otherwise. The targets then keep their tokens.
    Mask(&'a mut [f32]),
}

/// Sequence i of a lap is `seq_len + 1` tokens from place `i * seq_len` of its tape.
pub struct Sequences {
    corpus: Corpus,
    seq_len: u64,
    seed: Option<u64>,
    marks: Marks,
}

impl Sequences {
    /// Without a seed, every lap's tape is the corpus as it is stored.
    pub fn new(corpus: Corpus, seq_len: u64, seed: Option<u64>, marks: Marks) -> Result<Self> {
        check_range("seq_len", seq_len, 1, corpus.tokens().saturating_sub(1))?;
        Ok(Self { corpus, seq_len, seed, marks })
    }

    pub fn count(&self) -> u64 {
        (self.corpus.tokens() - 1) / self.seq_len
    }

    pub fn seq_len(&self) -> u64 {
        self.seq_len
    }

    fn tape(&self, lap: u64) -> Result<Tape<'_>> {
        Tape::new(&self.corpus, self.seq_len, self.seed, lap)
    }

    fn read(&self, tape: &Tape, index: u64, spans: &mut Vec<Span>) -> Result<()> {
        check_bound("index", index, self.count())?;
        tape.read(index * self.seq_len, self.seq_len + 1, spans)
    }

    pub fn spans(&self, index: u64, lap: u64) -> Result<Vec<Span>> {
        let mut spans = Vec::new();
        self.read(&self.tape(lap)?, index, &mut spans)?;
        spans.iter().try_for_each(|span| self.corpus.locate(span.document).map(drop))?;
        Ok(spans)
    }

    /// The sequences of a lap that hold any of a document, as ascending, disjoint ranges. There are
    /// two if the tape starts inside the document.
    pub fn holding(&self, document: u64, lap: u64) -> Result<Vec<Range<u64>>> {
        let (_, tokens) = self.corpus.locate(document)?;
        let (start, total) = (self.tape(lap)?.place_of(document)?, self.corpus.tokens());
        let end = start + (tokens.end - tokens.start);
        let mut ranges: Vec<Range<u64>> = Vec::new();
        for places in [0..end.saturating_sub(total), start..end.min(total)] {
            // A token on a cut is the last of one sequence and the first of the next.
            let first = places.start.saturating_sub(1) / self.seq_len;
            let first = first.max(ranges.last().map_or(0, |range| range.end));
            let stop = places.end.div_ceil(self.seq_len).min(self.count());
            if !places.is_empty() && first < stop {
                ranges.push(first..stop);
            }
        }
        Ok(ranges)
    }

    /// Writes a row for each (index, lap).
    pub fn fill<'a>(
        &self,
        draws: &[(u64, u64)],
        mut rows: impl Iterator<Item = Row<'a>>,
        poll: Poll,
    ) -> Result<()> {
        let (mut spans, mut ignored) = (Vec::new(), Vec::new());
        let mut tokens = reserve(self.seq_len + 1)?;
        tokens.resize(self.seq_len as usize + 1, 0);
        for same_lap in draws.chunk_by(|a, b| a.1 == b.1) {
            let tape = self.tape(same_lap[0].1)?;
            for (&(index, _), row) in same_lap.iter().zip(&mut rows) {
                poll()?;
                self.read(&tape, index, &mut spans)?;
                ignored.clear();
                let starts = self.copy(&spans, &mut tokens, &mut ignored)?;
                ignored.extend(starts.iter().map(|&start| start..start + 1));
                row.write(&tokens, &starts, &ignored);
            }
        }
        Ok(())
    }

    /// Copies the spans' tokens, and notes those that are not targets. Returns where in them
    /// documents start, if they are to be isolated.
    fn copy(
        &self,
        spans: &[Span],
        tokens: &mut [i64],
        ignored: &mut Vec<Range<usize>>,
    ) -> Result<Vec<usize>> {
        let Marks { isolate_documents, eos, bos, ref excluded } = self.marks;
        // Where tokens mark the documents and there is no index, a document may straddle files.
        let straddle = !self.corpus.indexed && eos.or(bos).is_some();
        let (mut starts, mut at, mut previous) = (Vec::new(), 0, None);
        for span in spans {
            let (part, extent) = self.corpus.locate(span.document)?;
            let (part, first) = (&self.corpus.shelf.parts[part], extent.start + span.start);
            let here = at..at + (span.stop - span.start) as usize;
            part.tokens.widen(first, &mut tokens[here.clone()]);
            if let Some(loss) = &part.loss {
                let masked = here.clone().zip(&loss[first as usize..]).filter(|pair| *pair.1 == 0);
                ignored.extend(masked.map(|(at, _)| at..at + 1));
            }
            if excluded.binary_search(&span.document).is_ok() {
                ignored.push(here.clone());
            }
            let is_start = previous.is_some_and(|previous| !straddle || span.document <= previous);
            starts.extend((isolate_documents && is_start).then_some(at));
            (at, previous) = (here.end, Some(span.document));
        }
        if isolate_documents && eos.or(bos).is_some() {
            let is_start = |&at: &usize| Some(tokens[at - 1]) == eos || Some(tokens[at]) == bos;
            starts.extend((1..tokens.len()).filter(is_start));
            starts.sort_unstable();
        }
        Ok(starts)
    }
}

impl Row<'_> {
    /// `starts` and `ignored` are places in `tokens`, which is one longer than the row.
    fn write(self, tokens: &[i64], starts: &[usize], ignored: &[Range<usize>]) {
        let len = self.inputs.len();
        self.inputs.copy_from_slice(&tokens[..len]);
        self.targets.copy_from_slice(&tokens[1..]);
        let mut start = 0;
        for &end in starts.iter().chain([&len]) {
            self.positions[start..end].iter_mut().zip(0..).for_each(|(out, at)| *out = at);
            start = end;
        }
        let ignored = ignored.iter().map(|tokens| tokens.start.saturating_sub(1)..tokens.end - 1);
        if let Labels::Mask(mask) = self.labels {
            mask.fill(1.0);
            return ignored.for_each(|targets| mask[targets].fill(0.0));
        }
        ignored.for_each(|targets| self.targets[targets].fill(IGNORED));
        if let Labels::Unshifted(labels) = self.labels {
            labels[0] = IGNORED;
            labels[1..].copy_from_slice(&self.targets[..len - 1]);
        }
    }
}
