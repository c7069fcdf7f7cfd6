//! Sequences: a corpus's tokens in rows, cut from a lap's tape or packed from its documents.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::best_fit::BestFit;
use super::rest::{Earlier, Progress, Rest, join};
use super::supply::Supply;
use super::tape::{Shuffle, Tape};
use super::whole_laps::{LaterLaps, WholeLaps};
use super::{Choice, Corpus, MAX_PACKED_LEN, Marks, Part, Span, Whole};
use crate::Result;
use crate::error::{MAX_LEN, check_bound, check_range};

type LapTape = (u64, Arc<Tape>);

/// How documents become rows.
pub enum Packing {
    /// Sequence i of a lap is `seq_len + 1` tokens from place `i * seq_len` of its tape.
    None,
    BestFit,
    Whole(Whole),
    /// As `None`, but cut from what these sequences, over the corpus's start, had yet to give.
    /// Without later laps, each lap is that rest again.
    After(Arc<Sequences>, Progress, Option<LaterLaps>),
}

/// What a usual row takes, for a reader that keeps to a budget.
#[derive(Clone, Copy, Default)]
pub struct RowCost {
    pub bytes: u64,
    pub ranges: u64,
    /// The places in the indexes that its search looks at.
    pub index_places: u64,
}

pub struct Sequences {
    corpus: Corpus,
    seq_len: u64,
    shuffle: Shuffle,
    rows: Rows,
    /// With the whole corpus's sequences, which they draw.
    whole_laps: Option<(WholeLaps, Box<Sequences>)>,
    marks: Marks,
    /// An even lap's and an odd one's, since a batch can straddle two.
    tapes: [Mutex<Option<LapTape>>; 2],
}

enum Rows {
    Concatenated,
    Rest(Rest<Sequences>),
    BestFit(BestFit),
    Whole(Whole),
}

impl Sequences {
    pub fn new(
        corpus: Corpus,
        seq_len: u64,
        shuffle: Shuffle,
        packing: Packing,
        marks: Marks,
    ) -> Result<Self> {
        let (documents, tokens) = (corpus.documents(), corpus.tokens());
        check_range("the number of tokens", tokens, 1, u64::MAX)?;
        let longest = match packing {
            Packing::None => tokens - 1,
            Packing::After(..) => MAX_LEN,
            Packing::BestFit | Packing::Whole(_) => MAX_PACKED_LEN,
        };
        check_range("seq_len", seq_len, 1, longest)?;
        let mut whole_laps = None;
        let rows = match packing {
            Packing::None => Rows::Concatenated,
            Packing::After(earlier, progress, later) => {
                let rest = Rest::new(&corpus, earlier, progress)?;
                if let Some(later) = later {
                    let rows = Self::count_in(rest.unread() + rest.added.tokens(), seq_len);
                    let all = Self::new(
                        corpus.clone(),
                        seq_len,
                        shuffle,
                        Packing::None,
                        Marks::default(),
                    )?;
                    whole_laps = Some((WholeLaps::new(all.count(), later, rows), Box::new(all)));
                }
                Rows::Rest(rest)
            }
            Packing::BestFit => Rows::BestFit(BestFit::new(&corpus, seq_len)),
            Packing::Whole(whole) => {
                let lengths = whole.lengths().len() as u64;
                check_range("the number of lengths", lengths, documents, documents)?;
                Rows::Whole(whole)
            }
        };
        Ok(Self { corpus, seq_len, shuffle, rows, whole_laps, marks, tapes: Default::default() })
    }

    /// How many sequences so many tokens make, without packing.
    pub fn count_in(tokens: u64, seq_len: u64) -> u64 {
        tokens.saturating_sub(1).checked_div(seq_len).unwrap_or(0)
    }

    pub fn count(&self) -> u64 {
        if let Some((laps, _)) = &self.whole_laps {
            return laps.size();
        }
        match &self.rows {
            Rows::Concatenated | Rows::Rest(_) => Self::count_in(self.tokens(), self.seq_len),
            Rows::BestFit(best_fit) => best_fit.count(),
            Rows::Whole(whole) => whole.count(),
        }
    }

    /// The tokens that a lap is made from.
    pub fn tokens(&self) -> u64 {
        let unread = if let Rows::Rest(rest) = &self.rows { rest.unread() } else { 0 };
        unread + self.taped().tokens()
    }

    /// The documents that lie on its own tapes.
    fn taped(&self) -> &Corpus {
        if let Rows::Rest(rest) = &self.rows { &rest.added } else { &self.corpus }
    }

    pub fn seq_len(&self) -> u64 {
        self.seq_len
    }

    /// It looks at every part.
    pub fn row_cost(&self) -> RowCost {
        const PLACES_A_STRAND: u64 = 16;
        const PLACES_A_SPAN: u64 = 4;
        let (corpus, parts) = (&self.corpus, &self.corpus.table.parts);
        let width =
            |part: &Part| part.tokens.kind.width() + part.loss.map_or(0, |l| l.kind.width());
        let arrays = 1 + u64::from(parts.iter().any(|part| part.loss.is_some()));
        let spans = 2 + self.seq_len / (corpus.tokens() / corpus.documents()).max(1);
        let is_mixed = matches!(self.shuffle, Shuffle::Documents(_));
        let strands = if is_mixed { Tape::strands(corpus, self.seq_len) } else { 1 };
        RowCost {
            bytes: (self.seq_len + 1).saturating_mul(parts.iter().map(width).max().unwrap_or(0)),
            ranges: spans.saturating_mul(arrays),
            index_places: spans
                .saturating_mul(PLACES_A_SPAN)
                .saturating_add(strands * PLACES_A_STRAND),
        }
    }

    pub fn marks(&self) -> &Marks {
        &self.marks
    }

    /// The documents' lengths, if the packing holds them.
    pub fn lengths(&self) -> Option<&[u32]> {
        if let Rows::Whole(whole) = &self.rows { Some(whole.lengths()) } else { None }
    }

    fn tape(&self, supply: &impl Supply, lap: u64) -> Result<Arc<Tape>> {
        // Nothing waits for the lock: after a fork, its holder may not exist.
        let recent = &self.tapes[lap as usize % 2];
        let kept = recent.try_lock().ok().and_then(|kept| kept.clone());
        if let Some((_, tape)) = kept.filter(|(kept_lap, _)| *kept_lap == lap) {
            return Ok(tape);
        }
        let tape = Arc::new(Tape::new(self.taped(), supply, self.seq_len, self.shuffle, lap)?);
        if let Ok(mut kept) = recent.try_lock() {
            *kept = Some((lap, tape.clone()));
        }
        Ok(tape)
    }

    fn seed_and_lap(&self, lap: u64) -> (u64, u64) {
        match self.shuffle {
            Shuffle::Nothing => (0, 0),
            Shuffle::Cuts(seed) | Shuffle::Documents(seed) => (seed, lap),
        }
    }

    /// The sequences that a draw is cut from, and its index and lap there.
    fn line_of(&self, index: u64, lap: u64) -> Result<(&Self, u64, u64)> {
        if let Some((laps, all)) = &self.whole_laps
            && let Some((index, lap)) = laps.draw(index, lap)?
        {
            return Ok((all, index, lap));
        }
        Ok((self, index, lap))
    }

    /// They are checked only as far as finding them needs.
    fn unchecked_spans(&self, supply: &impl Supply, index: u64, lap: u64) -> Result<Vec<Span>> {
        check_bound("index", index, self.count())?;
        match &self.rows {
            Rows::Concatenated | Rows::Rest(_) => {
                let (line, index, lap) = self.line_of(index, lap)?;
                let first = index * self.seq_len;
                line.read(supply, lap, first..first + self.seq_len + 1)
            }
            Rows::BestFit(best_fit) => best_fit.spans(&*self.tape(supply, lap)?, supply, index),
            Rows::Whole(whole) => Ok(whole.spans(index, self.seed_and_lap(lap))),
        }
    }

    fn chosen(&self, supply: &impl Supply, index: u64, lap: u64) -> Result<(Vec<Span>, Choice)> {
        let spans = self.unchecked_spans(supply, index, lap)?;
        if matches!(self.rows, Rows::Whole(_)) {
            spans.iter().for_each(|span| self.corpus.prefetch(supply, span.document));
        }
        spans.iter().for_each(|span| self.corpus.prefetch_length(supply, span.document));
        let is_packed = matches!(self.rows, Rows::BestFit(_) | Rows::Whole(_));
        let padded_to = is_packed.then_some(self.seq_len);
        let choice = Choice::new(&self.corpus, supply, &spans, padded_to, &self.marks)?;
        Ok((spans, choice))
    }

    /// What attention within documents costs: the squared lengths of a row's pieces, added up.
    /// Padding is one more piece, and the last target is none.
    pub fn attention_cost(&self, supply: &impl Supply, index: u64, lap: u64) -> Result<f64> {
        let (mut left, mut cost) = (self.seq_len, 0);
        for span in self.unchecked_spans(supply, index, lap)? {
            let len = span.len().min(left);
            (left, cost) = (left - len, cost + u128::from(len).pow(2));
        }
        Ok((cost + u128::from(left).pow(2)) as f64)
    }

    /// A packed row's spans are its inputs. Others' also have the last target.
    pub fn spans(&self, supply: &impl Supply, index: u64, lap: u64) -> Result<Vec<Span>> {
        Ok(self.chosen(supply, index, lap)?.0)
    }

    pub fn choose(&self, supply: &impl Supply, index: u64, lap: u64) -> Result<Choice> {
        Ok(self.chosen(supply, index, lap)?.1)
    }

    /// The sequences of a lap that hold any of a document, as ascending, disjoint ranges.
    pub fn holding(
        &self,
        supply: &impl Supply,
        document: u64,
        lap: u64,
    ) -> Result<Vec<Range<u64>>> {
        self.corpus.locate(supply, document)?;
        if let Some((laps, all)) = &self.whole_laps
            && let Some(ranges) = laps.holding(lap, |lap| all.holding(supply, document, lap))?
        {
            return Ok(joined(ranges));
        }
        let (len, mut ranges) = (self.seq_len, Vec::new());
        let alone = |index| index..index + 1;
        if let Rows::Whole(whole) = &self.rows {
            ranges.extend(whole.holding(document, self.seed_and_lap(lap)).into_iter().map(alone));
            return Ok(joined(ranges));
        }
        for places in self.places_of(supply, lap, document)? {
            if let Rows::BestFit(best_fit) = &self.rows {
                let rows = best_fit.holding(&*self.tape(supply, lap)?, supply, document, places)?;
                ranges.extend(rows.into_iter().map(alone));
            } else {
                // A token on a cut is the last of one sequence and the first of the next.
                let stop = places.end.div_ceil(len).min(self.count());
                ranges.push(places.start.saturating_sub(1) / len..stop);
            }
        }
        Ok(joined(ranges))
    }
}

impl Earlier for Sequences {
    fn corpus(&self) -> &Corpus {
        &self.corpus
    }

    fn count(&self) -> u64 {
        Sequences::count(self)
    }

    fn seq_len(&self) -> u64 {
        self.seq_len
    }

    fn read(
        &self,
        supply: &impl Supply,
        lap: u64,
        Range { start, end }: Range<u64>,
    ) -> Result<Vec<Span>> {
        let Rows::Rest(rest) = &self.rows else {
            return self.tape(supply, lap)?.read(supply, start, end - start);
        };
        let (unread, mut spans) = (rest.unread(), Vec::new());
        if start < unread {
            spans = rest.read(supply, start..end.min(unread))?;
        }
        if end > unread {
            let first = start.max(unread);
            let added = self.tape(supply, lap)?.read(supply, first - unread, end - first)?;
            join(&mut spans, added.into_iter().map(|span| rest.in_corpus(span)));
        }
        Ok(spans)
    }

    fn places_of(&self, supply: &impl Supply, lap: u64, document: u64) -> Result<Vec<Range<u64>>> {
        let Rows::Rest(rest) = &self.rows else {
            return self.tape(supply, lap)?.places_of(supply, document);
        };
        let (unread, mut found) = (rest.unread(), rest.places_of(supply, document)?);
        if let Some(added) = rest.among_added(document) {
            let places = self.tape(supply, lap)?.places_of(supply, added)?;
            found.extend(places.into_iter().map(|own| unread + own.start..unread + own.end));
        }
        Ok(found)
    }
}

fn joined(mut ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|later, kept| {
        let touches = later.start <= kept.end;
        kept.end = if touches { kept.end.max(later.end) } else { kept.end };
        touches
    });
    ranges
}
