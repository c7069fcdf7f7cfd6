//! The table that leads from a selection's documents back to those of its parts.

use std::sync::Arc;

use super::Integers;
use super::supply::Supply;
use crate::{Error, Result};

#[derive(Clone)]
pub(super) struct Selection {
    /// For errors.
    pub name: Arc<str>,
    /// The rows, end to end.
    pub words: Integers,
    pub tokens: u64,
}

impl Selection {
    pub fn documents(&self) -> u64 {
        self.words.len / 2
    }

    /// The tokens before a document other than the first.
    #[inline(always)]
    pub fn start(&self, supply: &impl Supply, document: u64) -> Result<u64> {
        Ok(self.words.get(supply, 2 * document - 1)? as u64)
    }

    #[inline(always)]
    pub fn prefetch(&self, supply: &impl Supply, document: u64) {
        self.words.prefetch(supply, (2 * document).wrapping_sub(1));
    }

    /// A document's number among the parts' `count` documents.
    #[inline(always)]
    pub fn number(&self, supply: &impl Supply, document: u64, count: u64) -> Result<u64> {
        let number = self.words.get(supply, 2 * document)? as u64;
        if number < count { Ok(number) } else { Err(self.damaged(document)) }
    }

    #[cold]
    pub fn damaged(&self, document: u64) -> Error {
        Error::Invalid(format!(
            "{} is damaged, or its files have changed: its document {document} does not fit them",
            self.name
        ))
    }
}
