//! The arrays that a model takes for one sequence.

use std::ops::Range;

use super::IntegerType;
use super::choice::{Choice, Marks, Run};
use crate::backend::{Backend, Kernel, Lanes};

/// The target that torch's cross-entropy skips.
const IGNORED: i64 = -100;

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

impl Row<'_> {
    /// `read` has the bytes of each of the choice's ranges.
    pub fn write(self, choice: &Choice, read: &[impl AsRef<[u8]>], marks: &Marks) {
        Backend::active().run(Writing { row: self, choice, read, marks });
    }

    #[inline(always)]
    fn copy(&mut self, run: &Run, bytes: &[u8]) {
        let (Range { start, end }, kind) = (run.places.clone(), run.tokens.kind);
        let (inputs, first_target) = (start..end.min(self.inputs.len()), run.first_target);
        kind.widen(bytes, &mut self.inputs[inputs]);
        let skipped = (first_target - start) * kind.width() as usize;
        kind.widen(&bytes[skipped..], &mut self.targets[first_target - 1..end - 1]);
    }

    /// The places after the first that follow the end of a document.
    #[inline(always)]
    fn document_starts(&self, choice: &Choice, marks: &Marks) -> Vec<usize> {
        const BLOCK: usize = 64;
        let mut starts = choice.starts.clone();
        // The padding is often the eos, and yet it counts as one document.
        let real = ..choice.padding.map_or(self.inputs.len(), |(first_input, _)| first_input);
        for (tokens, mark) in [(&self.inputs[real], marks.eos), (&self.targets[real], marks.bos)] {
            let Some(mark) = mark else { continue };
            for (first, block) in (1..).step_by(BLOCK).zip(tokens.chunks(BLOCK)) {
                // Without an early exit, this test vectorises.
                if block.iter().fold(false, |found, &token| found | (token == mark)) {
                    starts.extend((first..).zip(block).filter(|at| *at.1 == mark).map(|at| at.0));
                }
            }
        }
        starts
    }

    fn ignore(&mut self, places: Range<usize>) {
        let targets = places.start - 1..places.end - 1;
        match &mut self.labels {
            Labels::Mask(mask) => mask[targets].fill(0.0),
            _ => self.targets[targets].fill(IGNORED),
        }
    }

    /// Ignores the targets of a run that its loss mask marks 0.
    #[inline(always)]
    fn mask(&mut self, run: &Run, kind: IntegerType, bytes: &[u8]) {
        const BLOCK: usize = 256;
        let (mut flags, width) = ([0; BLOCK], kind.width() as usize);
        let bytes = &bytes[(run.first_target - run.places.start) * width..];
        for (first, block) in
            (run.first_target - 1..).step_by(BLOCK).zip(bytes.chunks(BLOCK * width))
        {
            let flags = &mut flags[..block.len() / width];
            kind.widen(block, flags);
            match &mut self.labels {
                Labels::Mask(mask) => keep_where(flags, &mut mask[first..], 0.0),
                _ => keep_where(flags, &mut self.targets[first..], IGNORED),
            }
        }
    }
}

#[inline(always)]
fn keep_where<T: Copy>(flags: &[i64], values: &mut [T], otherwise: T) {
    for (value, &flag) in values.iter_mut().zip(flags) {
        *value = if flag == 0 { otherwise } else { *value };
    }
}

/// A kernel only so that its loops are compiled for the widest vectors.
struct Writing<'a, 'b, B> {
    row: Row<'a>,
    choice: &'b Choice,
    read: &'b [B],
    marks: &'b Marks,
}

impl<B: AsRef<[u8]>> Kernel for Writing<'_, '_, B> {
    #[inline(always)]
    fn run<const N: usize, L: Lanes>(self, _: L) {
        let Self { mut row, choice, read, marks } = self;
        let len = row.inputs.len();
        if let Labels::Mask(mask) = &mut row.labels {
            // Not `fill`, which is not inlined, and so would not use these vectors.
            for weight in mask.iter_mut() {
                *weight = 1.0;
            }
        }
        let (mut at, mut masks) = (0, Vec::new());
        for run in &choice.runs {
            row.copy(run, read[at].as_ref());
            masks.extend(run.loss.map(|loss| (run, loss.kind, read[at + 1].as_ref())));
            at += 1 + usize::from(run.loss.is_some());
        }
        if let Some((first_input, first_target)) = choice.padding {
            row.inputs[first_input..].fill(marks.pad);
            row.targets[first_target - 1..].fill(marks.pad);
        }
        let mut starts = Vec::new();
        if marks.isolate_documents {
            starts = row.document_starts(choice, marks);
            if !marks.keep_first_targets {
                for &place in &starts {
                    if marks.stop != Some(row.targets[place - 1]) {
                        row.ignore(place..place + 1);
                    }
                }
            }
            starts.extend(&choice.cuts);
            starts.sort_unstable();
        }
        let mut start = 0;
        for &end in starts.iter().chain([&len]) {
            for (at, position) in row.positions[start..end].iter_mut().enumerate() {
                *position = at as i64;
            }
            start = end;
        }
        choice.ignored.iter().for_each(|places| row.ignore(places.clone()));
        for (run, kind, bytes) in masks {
            row.mask(run, kind, bytes);
        }
        if let Labels::Unshifted(labels) = row.labels {
            labels[0] = IGNORED;
            labels[1..].copy_from_slice(&row.targets[..len - 1]);
        }
    }
}
