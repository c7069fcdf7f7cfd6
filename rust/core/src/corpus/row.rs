//! The arrays that a model takes for one sequence.

use std::ops::Range;

use super::Part;
use crate::backend::{Backend, Kernel, Lanes};

/// The target that torch's cross-entropy skips.
const IGNORED: i64 = -100;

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

/// Consecutive tokens of a part, from `first` on.
pub(super) struct Run<'a> {
    pub part: &'a Part,
    pub first: u64,
    /// Where they go in the sequence. Place p is input p and target p - 1.
    pub places: Range<usize>,
    pub starts_document: bool,
    pub excluded: bool,
}

impl Row<'_> {
    /// The runs fill one place more than the row has.
    pub(super) fn write(self, runs: &[Run], marks: &Marks) {
        Backend::active().run(Writing { row: self, runs, marks });
    }

    #[inline(always)]
    fn copy(&mut self, run: &Run) {
        let Range { start, end } = run.places;
        let (inputs, first_target) = (start..end.min(self.inputs.len()), start.max(1));
        run.part.tokens.widen(run.first, &mut self.inputs[inputs]);
        let first = run.first + (first_target - start) as u64;
        run.part.tokens.widen(first, &mut self.targets[first_target - 1..end - 1]);
    }

    /// The places after the first at which a document starts, in order.
    #[inline(always)]
    fn document_starts(&self, runs: &[Run], marks: &Marks) -> Vec<usize> {
        const BLOCK: usize = 64;
        let starting = runs.iter().filter(|run| run.starts_document);
        let mut starts: Vec<_> = starting.map(|run| run.places.start).collect();
        for (tokens, mark) in [(&*self.inputs, marks.eos), (&*self.targets, marks.bos)] {
            let Some(mark) = mark else { continue };
            for (first, block) in (1..).step_by(BLOCK).zip(tokens.chunks(BLOCK)) {
                // Without an early exit, this test vectorises.
                if block.iter().fold(false, |found, &token| found | (token == mark)) {
                    starts.extend((first..).zip(block).filter(|at| *at.1 == mark).map(|at| at.0));
                }
            }
        }
        starts.sort_unstable();
        starts
    }

    fn ignore(&mut self, places: Range<usize>) {
        let targets = places.start.saturating_sub(1)..places.end - 1;
        match &mut self.labels {
            Labels::Mask(mask) => mask[targets].fill(0.0),
            _ => self.targets[targets].fill(IGNORED),
        }
    }
}

/// A kernel only so that its loops are compiled for the widest vectors.
struct Writing<'a, 'b> {
    row: Row<'a>,
    runs: &'b [Run<'b>],
    marks: &'b Marks,
}

impl Kernel for Writing<'_, '_> {
    #[inline(always)]
    fn run<const N: usize, L: Lanes>(self, _: L) {
        let Self { mut row, runs, marks } = self;
        let len = row.inputs.len();
        if let Labels::Mask(mask) = &mut row.labels {
            mask.fill(1.0);
        }
        for run in runs {
            row.copy(run);
        }
        let starts =
            if marks.isolate_documents { row.document_starts(runs, marks) } else { vec![] };
        let mut start = 0;
        for &end in starts.iter().chain([&len]) {
            for (at, position) in row.positions[start..end].iter_mut().enumerate() {
                *position = at as i64;
            }
            start = end;
        }
        if !marks.keep_first_targets {
            starts.iter().for_each(|&place| row.ignore(place..place + 1));
        }
        for run in runs {
            if run.excluded {
                row.ignore(run.places.clone());
            } else if let Some(loss) = &run.part.loss {
                let masked = run.places.clone().zip(&loss[run.first as usize..]);
                masked.filter(|at| *at.1 == 0).for_each(|(place, _)| row.ignore(place..place + 1));
            }
        }
        if let Labels::Unshifted(labels) = row.labels {
            labels[0] = IGNORED;
            labels[1..].copy_from_slice(&row.targets[..len - 1]);
        }
    }
}
