//! One token file or Arrow chunk, in the one shape to which every format's index reduces.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Integers;
use super::search::last_at_most;
use super::supply::Supply;
use crate::{Error, Result};

/// What is taken of a part, in the part's own numbers.
#[derive(Clone, Debug)]
pub struct Window {
    pub documents: Range<u64>,
    pub tokens: Range<u64>,
}

/// Tokens cut into *pieces*. A document is one piece, or with `groups` any number of them.
pub struct Part {
    /// The file that holds the offsets, for errors.
    pub name: String,
    pub tokens: Integers,
    pub pieces: u64,
    /// Where each piece but the last ends, as `origin + (tokens << shift)`. Without it, the pieces
    /// have one length.
    pub ends: Option<Integers>,
    pub origin: i64,
    pub shift: u32,
    /// Each piece's length, if the format stores that too. The two must agree.
    pub lengths: Option<Integers>,
    /// Each document's first piece, and then the number of pieces.
    pub groups: Option<Integers>,
    /// A value for each token: 0 if the token is not to be a target.
    pub loss: Option<Integers>,
    /// So many of the first documents are known to be one piece each, with sound offsets.
    plain: AtomicU64,
}

impl Part {
    /// Documents of one length.
    pub fn even(name: String, tokens: Integers, pieces: u64) -> Self {
        let (ends, lengths, groups, loss) = (None, None, None, None);
        Self {
            name,
            tokens,
            pieces,
            ends,
            origin: 0,
            shift: 0,
            lengths,
            groups,
            loss,
            plain: 0.into(),
        }
    }

    #[inline(always)]
    pub(super) fn documents(&self) -> u64 {
        self.groups.map_or(self.pieces, |groups| groups.len - 1)
    }

    pub(super) fn whole(&self) -> Window {
        Window { documents: 0..self.documents(), tokens: 0..self.tokens.len }
    }

    pub(super) fn check_window(&self, Window { documents, tokens }: &Window) -> Result<()> {
        let is_within = |range: &Range<u64>, len| range.start <= range.end && range.end <= len;
        let fits = is_within(documents, self.documents())
            && is_within(tokens, self.tokens.len)
            && (tokens.is_empty() || !documents.is_empty());
        let cause = || format!("its documents {documents:?} cannot be its tokens {tokens:?}");
        if fits { Ok(()) } else { Err(self.damaged(&cause())) }
    }

    /// Checks what the other methods take for granted.
    pub(super) fn check_shape(&self) -> Result<()> {
        let has_ends = match self.ends {
            Some(ends) => self.pieces.saturating_sub(1) <= ends.len,
            None => self.tokens.len.is_multiple_of(self.pieces),
        };
        let fits = self.shift < 8
            && has_ends
            && (self.pieces > 0 || self.tokens.len == 0)
            && self.lengths.is_none_or(|lengths| lengths.len == self.pieces)
            && self.groups.is_none_or(|groups| groups.len > u64::from(self.pieces > 0))
            && self.loss.is_none_or(|loss| loss.len == self.tokens.len);
        if fits { Ok(()) } else { Err(self.damaged("its documents do not cover its tokens")) }
    }

    /// The tokens before a document. That reads nothing for the first, or the one past the last.
    #[inline(always)]
    pub(super) fn start(&self, supply: &impl Supply, document: u64) -> Result<u64> {
        self.piece_start(supply, self.first_piece(supply, document)?, document)
    }

    /// The tokens of a run of documents.
    #[inline(always)]
    pub(super) fn extent(&self, supply: &impl Supply, documents: Range<u64>) -> Result<Range<u64>> {
        let end = self.start(supply, documents.end);
        let (start, end) = (self.start(supply, documents.start)?, end?);
        if start <= end { Ok(start..end) } else { Err(self.backwards(documents.start)) }
    }

    /// Writes the lengths of one or more documents from `first` on, in loops that vectorise. It
    /// gives up unless the index is in memory and sound there, and each document is one piece.
    pub(super) fn plain_lengths(
        &self,
        supply: &impl Supply,
        first: u64,
        out: &mut [u64],
    ) -> Option<()> {
        let (len, ends) = (out.len() as u64, self.ends?);
        let end = first + len;
        let piece = self.first_piece(supply, first).ok()?;
        (self.first_piece(supply, end).ok()? == piece + len).then_some(())?;
        let mut strays = 0;
        if let Some(groups) = self.groups_for(end) {
            for (group, expected) in groups.slice(first, len).words(supply)?.zip(piece..) {
                strays |= group ^ expected;
            }
        }
        let (last, inner) = out.split_last_mut()?;
        let mut before = self.piece_start(supply, piece, first).ok()? << self.shift;
        let misaligned = (1 << self.shift) - 1;
        for (length, stop) in inner.iter_mut().zip(ends.slice(piece, len - 1).words(supply)?) {
            let stop = stop.wrapping_sub(self.origin as u64);
            let bytes = stop.wrapping_sub(before);
            strays |= ((stop | bytes) >> 63) | (bytes & misaligned);
            (*length, before) = (bytes >> self.shift, stop);
        }
        *last =
            self.piece_start(supply, piece + len, end).ok()?.checked_sub(before >> self.shift)?;
        (strays == 0).then_some(())
    }

    /// Prepares for [`Part::start`], on the guess that each document is one piece.
    #[inline(always)]
    pub(super) fn prefetch(&self, supply: &impl Supply, document: u64) {
        if let Some(ends) = &self.ends {
            ends.prefetch(supply, document.wrapping_sub(1));
        }
        if let Some(groups) = self.groups_for(document) {
            groups.prefetch(supply, document);
        }
    }

    /// Prepares for [`Part::check`].
    pub(super) fn prefetch_length(&self, supply: &impl Supply, document: u64) {
        if let Some(lengths) = self.lengths.filter(|_| document >= self.plain.load(Relaxed)) {
            lengths.prefetch(supply, document);
        }
    }

    #[inline(always)]
    fn groups_for(&self, document: u64) -> Option<&Integers> {
        self.groups.as_ref().filter(|_| document > self.plain.load(Relaxed))
    }

    /// Looks for more plain documents, if the index is in memory. Returns whether to look again.
    pub(super) fn sweep<const DOCUMENTS: usize>(&self, supply: &impl Supply) -> bool {
        let first = self.plain.load(Relaxed);
        let end = (first + DOCUMENTS as u64).min(self.documents()).min(self.pieces);
        let are_plain = || {
            let (mut found, mut stored) = ([0; DOCUMENTS], [0; DOCUMENTS]);
            let (found, stored) =
                (&mut found[..(end - first) as usize], &mut stored[..(end - first) as usize]);
            self.plain_lengths(supply, first, found)?;
            let Some(lengths) = self.lengths else { return Some(()) };
            let bytes = supply.held(lengths.file)?;
            lengths.kind.widen(&bytes[lengths.slice(first, 0).offset as usize..], stored);
            (bytemuck::cast_slice::<i64, u64>(stored) == found).then_some(())
        };
        let is_held = self.ends.is_some_and(|ends| supply.held(ends.file).is_some());
        is_held && first < end && are_plain().map(|()| self.plain.fetch_max(end, Relaxed)).is_some()
    }

    #[inline(always)]
    fn first_piece(&self, supply: &impl Supply, document: u64) -> Result<u64> {
        let Some(groups) = self.groups_for(document) else { return Ok(document) };
        if document == 0 || document == groups.len - 1 {
            return Ok(if document == 0 { 0 } else { self.pieces });
        }
        let piece = groups.get(supply, document)? as u64;
        if piece <= self.pieces { Ok(piece) } else { Err(self.outside(document)) }
    }

    /// An error blames `document`.
    #[inline(always)]
    fn piece_start(&self, supply: &impl Supply, piece: u64, document: u64) -> Result<u64> {
        if piece == 0 || piece == self.pieces {
            return Ok(if piece == 0 { 0 } else { self.tokens.len });
        }
        let Some(ends) = &self.ends else { return Ok(piece * (self.tokens.len / self.pieces)) };
        let offset = ends.get(supply, piece - 1)?.wrapping_sub(self.origin) as u64;
        let start = offset >> self.shift;
        let is_token = start << self.shift == offset && start <= self.tokens.len;
        if is_token { Ok(start) } else { Err(self.outside(document)) }
    }

    /// The document that holds a token, if the offsets are sound.
    pub(super) fn document_at(
        &self,
        supply: &impl Supply,
        token: u64,
        hint: Option<u64>,
    ) -> Result<u64> {
        let hint = hint.filter(|_| self.documents() == self.pieces);
        // A search in each array, and not one through both, which would read twice as many blocks.
        let start_of = |piece| self.piece_start(supply, piece, piece);
        let (piece, _) = last_at_most(token, (self.pieces, self.tokens.len), hint, start_of)?;
        let first_of = |document| self.first_piece(supply, document);
        Ok(last_at_most(piece, (self.documents(), self.pieces), None, first_of)?.0)
    }

    /// Checks a document's offsets, and the one on either side: an offset that is too high makes
    /// its own document swallow others, and only the next one run backwards.
    pub(super) fn check(&self, supply: &impl Supply, document: u64) -> Result<()> {
        if document + 2 <= self.plain.load(Relaxed) {
            return Ok(());
        }
        let mut start = 0;
        for near in document.saturating_sub(1)..=(document + 2).min(self.documents()) {
            let next = self.start(supply, near)?;
            if next < start {
                return Err(self.backwards(near - 1));
            }
            start = next;
        }
        let Some(lengths) = self.lengths else { return Ok(()) };
        for piece in self.first_piece(supply, document)?..self.first_piece(supply, document + 1)? {
            let start = self.piece_start(supply, piece, document)?;
            let end = self.piece_start(supply, piece + 1, document)?;
            if end < start {
                return Err(self.backwards(document));
            }
            if lengths.get(supply, piece)? as u64 != end - start {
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

    #[cold]
    pub(super) fn shrunk(&self, document: u64) -> Error {
        let cause = format!("document {document} of the corpus is shorter than when it was packed");
        Error::Invalid(format!("{} has changed: {cause}", self.name))
    }

    fn damaged(&self, cause: &str) -> Error {
        Error::Invalid(format!("{} is damaged: {cause}", self.name))
    }
}
