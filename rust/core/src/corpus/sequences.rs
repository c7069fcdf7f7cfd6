//! Sequences: windows on a lap's tape.

use std::ops::Range;

use super::row::{Marks, Row, Run};
use super::tape::Tape;
use super::{Corpus, Span};
use crate::error::{check_bound, check_range};
use crate::{Poll, Result};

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
        let (mut spans, mut runs) = (Vec::new(), Vec::new());
        for same_lap in draws.chunk_by(|a, b| a.1 == b.1) {
            let tape = self.tape(same_lap[0].1)?;
            for (&(index, _), row) in same_lap.iter().zip(&mut rows) {
                poll()?;
                self.read(&tape, index, &mut spans)?;
                self.resolve(&spans, &mut runs)?;
                row.write(&runs, &self.marks);
            }
        }
        Ok(())
    }

    /// Replaces `runs` with the spans' own, and starts to fetch them, so that their waits overlap.
    fn resolve<'a>(&'a self, spans: &[Span], runs: &mut Vec<Run<'a>>) -> Result<()> {
        // Where tokens mark the documents and there is no index, a document may straddle files.
        let straddle = !self.corpus.indexed && self.marks.eos.or(self.marks.bos).is_some();
        let (mut at, mut previous) = (0, None);
        runs.clear();
        for &Span { document, start, stop } in spans {
            let (part, extent) = self.corpus.locate(document)?;
            let (part, first) = (&self.corpus.table.parts[part], extent.start + start);
            let len = (stop - start) as usize;
            part.tokens.prefetch_run(first, len);
            runs.push(Run {
                part,
                first,
                places: at..at + len,
                starts_document: previous.is_some_and(|previous| !straddle || document <= previous),
                excluded: self.marks.excluded.binary_search(&document).is_ok(),
            });
            (at, previous) = (at + len, Some(document));
        }
        Ok(())
    }
}
