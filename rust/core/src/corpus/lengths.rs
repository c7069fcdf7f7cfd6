//! The lengths of many documents at once.

use super::supply::{Supply, together};
use super::{Corpus, PartTable};
use crate::Result;
use crate::error::check_range;

impl Corpus {
    /// Writes the lengths of the documents from `first` on. It checks only that their offsets rise.
    pub fn lengths_from(&self, supply: &impl Supply, first: u64, out: &mut [u64]) -> Result<()> {
        // A supply fetches more than it is asked for, and a miss costs more than a read.
        const STRIDE: usize = 32;
        let end = first.saturating_add(out.len() as u64);
        check_range("stop", end, 0, self.documents())?;
        let is_stored = self.indexed && self.selection.is_none();
        if is_stored && self.table.plain_lengths(supply, self.documents.start + first, out) {
            return Ok(());
        }
        together((first..=end).step_by(STRIDE), |at| self.start(supply, at).map(drop))?;
        let mut before = self.start(supply, first)?;
        together((first..end).zip(out), |(document, length)| {
            let after = self.start(supply, document + 1)?;
            let backwards = || self.backwards(supply, document..document + 1);
            (*length, before) = (after.checked_sub(before).ok_or_else(backwards)?, after);
            Ok(())
        })
    }

    /// Writes each document's length, once its offsets have been checked.
    pub fn lengths(&self, supply: &impl Supply, documents: &[u64], out: &mut [u64]) -> Result<()> {
        together(documents.iter().zip(out), |(&document, length)| {
            self.locate(supply, document).map(|(_, tokens)| *length = tokens.end - tokens.start)
        })
    }
}

impl PartTable {
    /// [`super::Part::plain_lengths`], across parts.
    fn plain_lengths(&self, supply: &impl Supply, mut first: u64, mut out: &mut [u64]) -> bool {
        while !out.is_empty() {
            let (at, within) = self.find(first);
            let len = (self.before[at + 1].0 - first).min(out.len() as u64);
            let (own, later) = out.split_at_mut(len as usize);
            if self.parts[at].plain_lengths(supply, within, own).is_none() {
                return false;
            }
            (first, out) = (first + len, later);
        }
        true
    }
}
