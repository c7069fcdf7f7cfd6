//! The rest of a lap: what a run had not drawn, and then the documents that are new since.
//!
//! The unread sequences' targets lie end to end, in the order in which they would have come. Each
//! such *piece* is found through the earlier sequences, so there is no table. `docs/orders.md` is
//! the specification.

use std::ops::Range;
use std::sync::Arc;

use super::supply::{Supply, together};
use super::{Corpus, Span};
use crate::error::check_range;
use crate::{Order, Result};

/// Where a run stood in one lap over some sequences.
pub struct Progress {
    pub lap: u64,
    /// The order in which the lap draws its sequences.
    pub order: Arc<dyn Order>,
    pub drawn: u64,
}

/// What a rest asks of the sequences that it is left from, which may themselves be a rest.
pub(super) trait Earlier {
    fn corpus(&self) -> &Corpus;

    fn count(&self) -> u64;

    fn seq_len(&self) -> u64;

    /// The spans of some places among the tokens that a lap is cut from.
    fn read(&self, supply: &impl Supply, lap: u64, places: Range<u64>) -> Result<Vec<Span>>;

    /// The places among those tokens that hold any of a document.
    fn places_of(&self, supply: &impl Supply, lap: u64, document: u64) -> Result<Vec<Range<u64>>>;
}

pub(super) struct Rest<E> {
    earlier: Arc<E>,
    progress: Progress,
    /// The documents that follow the earlier corpus's.
    pub added: Corpus,
    /// Where those begin in the whole corpus. With no index, that may be inside a document.
    first_added: (u64, u64),
}

impl<E: Earlier> Rest<E> {
    /// `earlier` are over the start of `corpus`. It reads nothing.
    pub fn new(corpus: &Corpus, earlier: Arc<E>, progress: Progress) -> Result<Self> {
        let count = earlier.count();
        check_range("the size of a lap's order", progress.order.size(), count, count)?;
        check_range("the number of drawn sequences", progress.drawn, 0, count)?;
        let (added, first_added) = corpus.beyond(earlier.corpus())?;
        Ok(Self { earlier, progress, added, first_added })
    }

    /// The tokens in all pieces.
    pub fn unread(&self) -> u64 {
        (self.earlier.count() - self.progress.drawn) * self.earlier.seq_len()
    }

    /// The spans of some places among the pieces.
    pub fn read(&self, supply: &impl Supply, places: Range<u64>) -> Result<Vec<Span>> {
        let (len, Progress { lap, order, drawn }) = (self.earlier.seq_len(), &self.progress);
        let pieces = places.start / len..places.end.div_ceil(len);
        let mut indices: Vec<u64> = pieces.clone().map(|piece| drawn + piece).collect();
        order.map(&mut indices)?;
        let mut spans = Vec::new();
        together(pieces.zip(indices), |(piece, index)| {
            let start = places.start.max(piece * len) - piece * len;
            let stop = places.end.min((piece + 1) * len) - piece * len;
            let targets = index * len + 1;
            join(&mut spans, self.earlier.read(supply, *lap, targets + start..targets + stop)?);
            Ok(())
        })?;
        Ok(spans)
    }

    /// The places among the pieces that hold any of a document.
    pub fn places_of(&self, supply: &impl Supply, document: u64) -> Result<Vec<Range<u64>>> {
        let (len, Progress { lap, order, drawn }) = (self.earlier.seq_len(), &self.progress);
        let mut found = Vec::new();
        if document >= self.earlier.corpus().documents() {
            return Ok(found);
        }
        for places in self.earlier.places_of(supply, *lap, document)? {
            // Counted among all targets, which start at place 1.
            let (first, end) = (places.start.saturating_sub(1), places.end - 1);
            for index in first / len..end.div_ceil(len).min(self.earlier.count()) {
                let positions = order.positions_of(index, &mut || Ok(()))?;
                for piece in positions.into_iter().filter_map(|at| at.checked_sub(*drawn)) {
                    let moved = |at: u64| at.clamp(index * len, (index + 1) * len) - index * len;
                    found.push(piece * len + moved(first)..piece * len + moved(end));
                }
            }
        }
        found.retain(|places| !places.is_empty());
        Ok(found)
    }

    /// A span of the added documents, in the whole corpus's numbers.
    pub fn in_corpus(&self, Span { document, start, stop }: Span) -> Span {
        let skipped = if document == 0 { self.first_added.1 } else { 0 };
        let document = self.first_added.0 + document;
        Span { document, start: start + skipped, stop: stop + skipped }
    }

    /// A document's number among the added ones, if it is one.
    pub fn among_added(&self, document: u64) -> Option<u64> {
        document.checked_sub(self.first_added.0).filter(|_| self.added.tokens() > 0)
    }
}

/// Appends spans. One that goes on where the last stopped makes that one longer.
pub(super) fn join(spans: &mut Vec<Span>, more: impl IntoIterator<Item = Span>) {
    for span in more {
        match spans.last_mut() {
            Some(last) if (last.document, last.stop) == (span.document, span.start) => {
                last.stop = span.stop;
            }
            _ => spans.push(span),
        }
    }
}

impl Corpus {
    /// What follows a start of this corpus, and the document and its token at which that begins.
    fn beyond(&self, start: &Corpus) -> Result<(Self, (u64, u64))> {
        check_range("the earlier documents", start.documents(), 0, self.documents())?;
        check_range("the earlier tokens", start.tokens(), 0, self.tokens())?;
        let tokens = self.tokens.start + start.tokens()..self.tokens.end;
        let (mut first, mut skipped) = (self.documents.start + start.documents(), 0);
        if !self.indexed && !tokens.is_empty() {
            let (part, _) = self.table.find_token(tokens.start);
            first = self.table.before[part].0;
            skipped = tokens.start - self.table.before[part].1.max(self.tokens.start);
        }
        let added = self.with_bounds(first..self.documents.end, tokens)?;
        Ok((added, (first - self.documents.start, skipped)))
    }
}
