//! What was chosen for a sequence: the bytes to read, and what to know when they are written.
//!
//! A sequence has one *place* more than its length. Place p is input p and target p - 1.

use std::ops::Range;

use super::supply::{ByteRange, Supply, together};
use super::{Corpus, Integers, Span};
use crate::Result;

/// What decides positions and ignored targets. None of it moves a token.
#[derive(Default)]
pub struct Marks {
    /// Positions restart at each document.
    pub isolate_documents: bool,
    /// Even so, a document's first token is the target of the token before it.
    pub keep_first_targets: bool,
    /// A token that ends a document.
    pub eos: Option<i64>,
    /// A token that starts one.
    pub bos: Option<i64>,
    /// A token that is a target even where it starts a document, so that a model learns to stop.
    pub stop: Option<i64>,
    /// Documents whose tokens are not targets, in ascending order.
    pub excluded: Vec<u64>,
    /// The token that fills up a packed row.
    pub pad: i64,
}

/// Consecutive tokens of a part.
pub(super) struct Run {
    pub tokens: Integers,
    pub loss: Option<Integers>,
    pub places: Range<usize>,
    /// Its first place is an input only, if that starts the row or follows a cut.
    pub first_target: usize,
}

/// Spans, located in their files. Neighbours in a file are one run, and so one read.
#[derive(Default)]
pub struct Choice {
    pub(super) runs: Vec<Run>,
    /// The places after the first that follow the end of a document in the index.
    pub(super) starts: Vec<usize>,
    /// In a packed row, those that follow a cut. Their targets are the cut documents' next tokens.
    pub(super) cuts: Vec<usize>,
    /// Places that are never targets.
    pub(super) ignored: Vec<Range<usize>>,
    /// The first input that is padding, and the first place whose target is.
    pub(super) padding: Option<(usize, usize)>,
}

impl Choice {
    /// The spans fill every place, or else they are the inputs of a row of `padded_to` tokens.
    pub(super) fn new(
        corpus: &Corpus,
        supply: &impl Supply,
        spans: &[Span],
        padded_to: Option<u64>,
        marks: &Marks,
    ) -> Result<Self> {
        // Where tokens mark the documents and there is no index, a document may straddle files.
        let straddle = !corpus.indexed && marks.eos.or(marks.bos).is_some();
        let (runs, starts) = (Vec::with_capacity(spans.len()), Vec::with_capacity(spans.len()));
        let mut choice = Self { runs, starts, ..Self::default() };
        let (mut at, mut first_target, mut reached) = (0, 1, None);
        // The corpus's token at which a document may run on from the previous span's file.
        let (mut runs_on_at, mut was_cut) = (None, false);
        together(spans, |&Span { document, start, stop }| {
            let (number, extent) = corpus.locate(supply, document)?;
            let (part, length) = (&corpus.table.parts[number], extent.end - extent.start);
            if stop > length {
                return Err(part.shrunk(document));
            }
            let is_cut = padded_to.is_some() && stop < length;
            let (next, end) =
                (at + (stop - start) as usize, extent.start + stop + u64::from(is_cut));
            let places = at..next + usize::from(is_cut);
            let before = if straddle { corpus.start(supply, document)? } else { 0 };
            if at > 0 && (runs_on_at != Some(before) || extent.start + start > 0) {
                choice.divide(at, first_target);
            }
            if marks.excluded.binary_search(&document).is_ok() {
                choice.ignored.push(first_target..places.end);
            } else if (start > 0 || was_cut) && first_target == at {
                // No document leads into the middle of another, or on from its own middle.
                choice.ignored.push(at..at + 1);
            }
            let joined = choice.runs.pop_if(|_| reached == Some((number, extent.start + start)));
            let (first, own_target) =
                joined.map_or((at, first_target), |run| (run.places.start, run.first_target));
            let len = (places.end - first) as u64;
            choice.runs.push(Run {
                tokens: part.tokens.slice(end - len, len),
                loss: part.loss.map(|loss| loss.slice(end - len, len)),
                places: first..places.end,
                first_target: own_target,
            });
            (at, first_target) = (next, places.end);
            runs_on_at = (straddle && end == part.tokens.len).then_some(before + stop);
            was_cut = stop < length;
            reached = (!is_cut).then_some((number, end));
            Ok(())
        })?;
        if let Some(len) = padded_to {
            choice.divide(at, first_target);
            choice.ignored.push(first_target..len as usize + 1);
            choice.padding = Some((at, first_target));
        }
        Ok(choice)
    }

    fn divide(&mut self, place: usize, first_target: usize) {
        if first_target > place { &mut self.cuts } else { &mut self.starts }.push(place);
    }

    /// What to read: each run's tokens, and then its loss mask if it has one.
    pub fn ranges(&self) -> impl Iterator<Item = ByteRange> {
        let arrays = self.runs.iter().flat_map(|run| [Some(run.tokens), run.loss]);
        arrays.flatten().map(Integers::range)
    }
}
