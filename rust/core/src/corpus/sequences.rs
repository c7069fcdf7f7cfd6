//! Sequences: windows on a lap's tape.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::supply::Supply;
use super::tape::{Shuffle, Tape};
use super::{Choice, Corpus, Marks, Span};
use crate::Result;
use crate::error::{check_bound, check_range};

type LapTape = (u64, Arc<Tape>);

/// Sequence i of a lap is `seq_len + 1` tokens from place `i * seq_len` of its tape.
pub struct Sequences {
    corpus: Corpus,
    seq_len: u64,
    shuffle: Shuffle,
    marks: Marks,
    /// An even lap's and an odd one's, since a batch can straddle two.
    tapes: [Mutex<Option<LapTape>>; 2],
}

impl Sequences {
    pub fn new(corpus: Corpus, seq_len: u64, shuffle: Shuffle, marks: Marks) -> Result<Self> {
        check_range("seq_len", seq_len, 1, corpus.tokens().saturating_sub(1))?;
        Ok(Self { corpus, seq_len, shuffle, marks, tapes: Default::default() })
    }

    /// How many sequences a corpus of so many tokens has.
    pub fn count_in(tokens: u64, seq_len: u64) -> u64 {
        tokens.saturating_sub(1).checked_div(seq_len).unwrap_or(0)
    }

    pub fn count(&self) -> u64 {
        Self::count_in(self.corpus.tokens(), self.seq_len)
    }

    pub fn seq_len(&self) -> u64 {
        self.seq_len
    }

    pub fn marks(&self) -> &Marks {
        &self.marks
    }

    fn tape(&self, supply: &impl Supply, lap: u64) -> Result<Arc<Tape>> {
        // Nothing waits for the lock: after a fork, its holder may not exist.
        let recent = &self.tapes[lap as usize % 2];
        let kept = recent.try_lock().ok().and_then(|kept| kept.clone());
        if let Some((_, tape)) = kept.filter(|(kept_lap, _)| *kept_lap == lap) {
            return Ok(tape);
        }
        let tape = Arc::new(Tape::new(&self.corpus, supply, self.seq_len, self.shuffle, lap)?);
        if let Ok(mut kept) = recent.try_lock() {
            *kept = Some((lap, tape.clone()));
        }
        Ok(tape)
    }

    fn unchecked_spans(&self, supply: &impl Supply, index: u64, lap: u64) -> Result<Vec<Span>> {
        check_bound("index", index, self.count())?;
        self.tape(supply, lap)?.read(supply, index * self.seq_len, self.seq_len + 1)
    }

    pub fn spans(&self, supply: &impl Supply, index: u64, lap: u64) -> Result<Vec<Span>> {
        let spans = self.unchecked_spans(supply, index, lap)?;
        Choice::new(&self.corpus, supply, &spans, &self.marks)?;
        Ok(spans)
    }

    pub fn choose(&self, supply: &impl Supply, index: u64, lap: u64) -> Result<Choice> {
        Choice::new(&self.corpus, supply, &self.unchecked_spans(supply, index, lap)?, &self.marks)
    }

    /// The sequences of a lap that hold any of a document, as ascending, disjoint ranges. There are
    /// two if the tape starts inside the document.
    pub fn holding(
        &self,
        supply: &impl Supply,
        document: u64,
        lap: u64,
    ) -> Result<Vec<Range<u64>>> {
        let (_, tokens) = self.corpus.locate(supply, document)?;
        let start = self.tape(supply, lap)?.place_of(supply, document)?;
        let total = self.corpus.tokens();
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
}
