//! Selecting documents, and finding where each came from.

use std::mem::replace;

use super::selection_table::Selection;
use super::supply::{Supply, together};
use super::{Corpus, Integers, Part};
use crate::error::{MAX_LEN, check_bound, check_range};
use crate::{Error, Result};

/// A document's number among those of all the parts, and where it ends in the selection.
pub type SelectionRow = [u64; 2];

/// So many documents' lengths stay in the CPU's cache.
const BLOCK: usize = 2048;
/// It is quicker to read the lengths of so many documents in a row than to jump over them.
const MOST_PASSED_OVER: u64 = 32;

impl Corpus {
    /// The selection of these parts' documents whose [`SelectionRow`]s are `words`.
    pub fn with_selection(&self, name: &str, words: Integers, tokens: u64) -> Result<Self> {
        if !self.indexed {
            return Err(Error::Invalid("a selection needs a document index".into()));
        }
        let most = if words.len < 2 { 0 } else { MAX_LEN };
        check_range("a selection's tokens", tokens, 0, most)?;
        let selection = Selection { name: name.into(), words, tokens };
        let documents = 0..selection.documents();
        Ok(Self { selection: Some(selection), documents, tokens: 0..tokens, ..self.clone() })
    }

    /// Writes the [`Corpus::origin`] of each document from `first` on, as one number that counts
    /// through all the parts' documents, whatever their windows.
    pub fn origins_from(&self, supply: &impl Supply, first: u64, out: &mut [u64]) -> Result<()> {
        let counts = self.table.parts.iter().map(Part::documents);
        let before: Vec<u64> =
            counts.scan(0u64, |sum, count| Some(replace(sum, sum.saturating_add(count)))).collect();
        together(out.iter_mut().enumerate(), |(at, number)| {
            let (part, row) = self.origin(supply, first.saturating_add(at as u64))?;
            *number = before[part].saturating_add(row);
            Ok(())
        })
    }

    /// Writes a row for each of these documents, which follow so many tokens.
    ///
    /// `lengths` may have those of all its documents, which spares a jump to each in the index.
    pub fn select(
        &self,
        supply: &impl Supply,
        documents: &[u64],
        lengths: Option<&[u64]>,
        tokens: u64,
        rows: &mut [SelectionRow],
    ) -> Result<()> {
        let (mut tokens, mut run) = (u128::from(tokens), Vec::new());
        together(documents.chunks(BLOCK).zip(rows.chunks_mut(BLOCK)), |(documents, rows)| {
            let extremes = |(low, high): (u64, u64), &at: &u64| (low.min(at), high.max(at));
            let (low, high) = documents.iter().fold((u64::MAX, 0), extremes);
            check_bound("document", high, self.documents())?;
            if let Some(lengths) = lengths {
                check_bound("document", high, lengths.len() as u64)?;
                run.clear();
                run.extend(documents.iter().map(|&at| lengths[at as usize]));
                self.write_rows(supply, documents, run.iter().copied(), &mut tokens, rows)
            } else if high - low < MOST_PASSED_OVER * documents.len() as u64 {
                run.resize((high - low + 1) as usize, 0);
                self.lengths_from(supply, low, &mut run)?;
                let lengths = documents.iter().map(|&at| run[(at - low) as usize]);
                self.write_rows(supply, documents, lengths, &mut tokens, rows)
            } else {
                run.resize(documents.len(), 0);
                self.lengths(supply, documents, &mut run)?;
                self.write_rows(supply, documents, run.iter().copied(), &mut tokens, rows)
            }
        })?;
        check_range("a selection's tokens", tokens.try_into().unwrap_or(u64::MAX), 0, MAX_LEN)
    }

    #[inline(always)]
    fn write_rows(
        &self,
        supply: &impl Supply,
        documents: &[u64],
        lengths: impl Iterator<Item = u64>,
        tokens: &mut u128,
        rows: &mut [SelectionRow],
    ) -> Result<()> {
        let (first, mut end) = (self.documents.start, *tokens);
        for ((&document, length), row) in documents.iter().zip(lengths).zip(&mut *rows) {
            end += u128::from(length);
            *row = [first + document, end as u64];
        }
        *tokens = end;
        let Some(selection) = &self.selection else { return Ok(()) };
        together(rows, |[number, _]| {
            selection.number(supply, *number, self.table.documents()).map(|own| *number = own)
        })
    }
}
