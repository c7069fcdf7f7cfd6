//! One token file or Arrow chunk, in the one shape to which every format's index reduces.

use bytes::Bytes;

use super::Integers;
use crate::{Error, Result};

/// Tokens cut into *pieces*. A document is one piece, or with `groups` any number of them.
pub struct Part {
    /// The file that holds the offsets, for errors.
    pub name: String,
    pub tokens: Integers,
    pub pieces: u64,
    /// Where each piece but the last ends, as `origin + (tokens << shift)`.
    pub ends: Integers,
    pub origin: i64,
    pub shift: u32,
    /// Each piece's length, if the format stores that too. The two must agree.
    pub lengths: Option<Integers>,
    /// Each document's first piece, and then the number of pieces.
    pub groups: Option<Integers>,
    /// A byte a token: 0 if the token is not to be a target.
    pub loss: Option<Bytes>,
}

impl Part {
    pub(super) fn documents(&self) -> u64 {
        self.groups.as_ref().map_or(self.pieces, |groups| groups.len() - 1)
    }

    /// Checks what the other methods take for granted.
    pub(super) fn check_shape(&self) -> Result<()> {
        let spans_pieces = |groups: &Integers| {
            groups.len() > 0
                && groups.get(0) == 0
                && groups.get(groups.len() - 1) as u64 == self.pieces
        };
        let fits = self.shift < 8
            && self.pieces <= self.ends.len() + 1
            && (self.pieces > 0 || self.tokens.len() == 0)
            && self.lengths.as_ref().is_none_or(|lengths| lengths.len() == self.pieces)
            && self.groups.as_ref().is_none_or(spans_pieces)
            && self.loss.as_ref().is_none_or(|loss| loss.len() as u64 == self.tokens.len());
        if fits { Ok(()) } else { Err(self.damaged("its documents do not cover its tokens")) }
    }

    /// The tokens before a document, unless its offset is damaged.
    #[inline(always)]
    pub(super) fn start(&self, document: u64) -> Option<u64> {
        self.piece_start(self.first_piece(document)?)
    }

    /// Prepares for [`Part::start`], on the guess that each document is one piece.
    #[inline(always)]
    pub(super) fn prefetch(&self, document: u64) {
        self.ends.prefetch(document.wrapping_sub(1));
        if let Some(groups) = &self.groups {
            groups.prefetch(document);
        }
    }

    #[inline(always)]
    fn first_piece(&self, document: u64) -> Option<u64> {
        let piece = match &self.groups {
            Some(groups) => groups.get(document) as u64,
            None => document,
        };
        (piece <= self.pieces).then_some(piece)
    }

    #[inline(always)]
    fn piece_start(&self, piece: u64) -> Option<u64> {
        if piece == 0 || piece == self.pieces {
            return Some(if piece == 0 { 0 } else { self.tokens.len() });
        }
        let offset = self.ends.get(piece - 1).wrapping_sub(self.origin) as u64;
        let start = offset >> self.shift;
        (start << self.shift == offset && start <= self.tokens.len()).then_some(start)
    }

    /// Checks a document's offsets, and the one on either side: an offset that is too high makes
    /// its own document swallow others, and only the next one run backwards.
    pub(super) fn check(&self, document: u64) -> Result<()> {
        let mut start = 0;
        for near in document.saturating_sub(1)..=(document + 2).min(self.documents()) {
            let next = self.start(near).ok_or_else(|| self.outside(near))?;
            if next < start {
                return Err(self.backwards(near - 1));
            }
            start = next;
        }
        let Some(lengths) = &self.lengths else { return Ok(()) };
        let first = |document| self.first_piece(document).ok_or_else(|| self.outside(document));
        for piece in first(document)?..first(document + 1)? {
            let bounds = self.piece_start(piece).zip(self.piece_start(piece + 1));
            let (start, end) = bounds.ok_or_else(|| self.outside(document))?;
            if end < start {
                return Err(self.backwards(document));
            }
            if lengths.get(piece) as u64 != end - start {
                let cause = format!("the length and the offsets of document {document} disagree");
                return Err(self.damaged(&cause));
            }
        }
        Ok(())
    }

    #[cold]
    pub(super) fn backwards(&self, document: u64) -> Error {
        self.damaged(&format!("its offsets go backwards at document {document}"))
    }

    #[cold]
    pub(super) fn outside(&self, document: u64) -> Error {
        let cause = "is not that of a token: it is out of range, misaligned or goes backwards";
        self.damaged(&format!("the offset of document {document} {cause}"))
    }

    fn damaged(&self, cause: &str) -> Error {
        Error::Invalid(format!("{} is damaged: {cause}", self.name))
    }
}
