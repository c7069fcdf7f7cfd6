//! What was chosen for a sequence: the bytes to read, and what to know when they are written.

use std::ops::Range;

use super::supply::{ByteRange, Supply, together};
use super::{Corpus, Integers, Marks, Span};
use crate::Result;

/// Consecutive tokens of a part.
pub(super) struct Run {
    pub tokens: Integers,
    pub loss: Option<Integers>,
    /// Where they go in the sequence. Place p is input p and target p - 1.
    pub places: Range<usize>,
}

/// Spans, located in their files. Neighbours in a file are one run, and so one read.
#[derive(Default)]
pub struct Choice {
    pub(super) runs: Vec<Run>,
    /// The places after the first at which the index starts a document.
    pub(super) starts: Vec<usize>,
    pub(super) excluded: Vec<Range<usize>>,
}

impl Choice {
    pub(super) fn new(
        corpus: &Corpus,
        supply: &impl Supply,
        spans: &[Span],
        marks: &Marks,
    ) -> Result<Self> {
        // Where tokens mark the documents and there is no index, a document may straddle files.
        let straddle = !corpus.indexed && marks.eos.or(marks.bos).is_some();
        let (runs, starts) = (Vec::with_capacity(spans.len()), Vec::with_capacity(spans.len()));
        let mut choice = Self { runs, starts, excluded: Vec::new() };
        let (mut at, mut previous, mut reached) = (0, None, None);
        together(spans, |&Span { document, start, stop }| {
            let (number, extent) = corpus.locate(supply, document)?;
            let places = at..at + (stop - start) as usize;
            if previous.is_some_and(|previous| !straddle || document <= previous) {
                choice.starts.push(at);
            }
            if marks.excluded.binary_search(&document).is_ok() {
                choice.excluded.push(places.clone());
            }
            let (part, end) = (&corpus.table.parts[number], extent.start + stop);
            let joined = choice.runs.pop_if(|_| reached == Some((number, extent.start + start)));
            let places = joined.map_or(at, |run| run.places.start)..places.end;
            let len = places.len() as u64;
            (at, previous, reached) = (places.end, Some(document), Some((number, end)));
            let loss = part.loss.map(|loss| loss.slice(end - len, len));
            choice.runs.push(Run { tokens: part.tokens.slice(end - len, len), loss, places });
            Ok(())
        })?;
        Ok(choice)
    }

    /// What to read: each run's tokens, and then its loss mask if it has one.
    pub fn ranges(&self) -> impl Iterator<Item = ByteRange> {
        let arrays = self.runs.iter().flat_map(|run| [Some(run.tokens), run.loss]);
        arrays.flatten().map(Integers::range)
    }
}
