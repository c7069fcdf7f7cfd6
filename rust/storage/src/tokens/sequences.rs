//! Choose, read, write: the core's sequences, with the reading between.

use std::collections::HashSet;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use shardeck_core::Poll;
use shardeck_core::corpus::{self as core, ByteRange, Choice, Row, RowCost};

use super::corpus::Corpus;
use super::view::{LINE, View};
use crate::error::{Error, Fault, Result};
use crate::io::budget::BUDGET;
use crate::io::counts::Counts;
use crate::io::job::{Draw, Jobs, Place, Start};
use crate::io::process::{PerProcess, new_id};
use crate::io::ranges::{memory_for, read_all};
use crate::io::threads::THREADS;

const SEARCHES_AT_ONCE: usize = 256;
/// After so many tokens' rows, a job lets others run.
const TOKENS_A_TURN: u64 = 1 << 18;

/// A choice, and the bytes of its ranges.
type Fetched = (Choice, Vec<Bytes>);

static JOBS: PerProcess<Jobs<Vec<Fetched>>> = PerProcess::new(Jobs::new);

/// Keeps reads that were started early, and their bytes. Dropping it cancels them.
pub struct Ticket(Vec<Place<Vec<Fetched>>>);

impl Ticket {
    pub fn is_ready(&self) -> bool {
        self.0.iter().all(|(job, _)| job.is_ready())
    }

    /// Whether anybody else has asked for one of its sequences.
    pub fn was_used(&self) -> bool {
        self.0.iter().any(|(job, _)| job.was_used())
    }

    fn has_other_rows(&self, draws: &[Draw]) -> bool {
        let draws: HashSet<_> = draws.iter().collect();
        let firsts = self.0.chunk_by(|a, b| Arc::ptr_eq(&a.0, &b.0)).map(|same| &same[0].0);
        firsts.flat_map(|job| &*job.draws).any(|draw| !draws.contains(draw))
    }

    fn wait(&self, poll: Poll) -> Result<Vec<&Fetched>> {
        let rows = self.0.iter().map(|(job, at)| async { Ok(&job.fetched().await?[*at]) });
        THREADS.get().wait(poll, try_join_all(rows))
    }
}

fn is_of_one_row(error: &Error) -> bool {
    let is_outage = matches!(error, Error::Read { fault: Fault::Unreachable, .. });
    !is_outage && !matches!(error, Error::Core(shardeck_core::Error::Interrupted))
}

/// Bytes of a local file.
enum Local<'a> {
    Mapped(&'a [u8]),
    Read(Bytes),
}

impl AsRef<[u8]> for Local<'_> {
    #[inline(always)]
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::Mapped(bytes) => bytes,
            Self::Read(bytes) => bytes,
        }
    }
}

pub struct Sequences {
    id: u64,
    pub corpus: Corpus,
    pub core: Arc<core::Sequences>,
    cost: RowCost,
}

impl Sequences {
    /// `core` must be over this corpus.
    pub fn new(corpus: &Corpus, core: core::Sequences) -> Arc<Self> {
        let cost = if corpus.by_ranges() { core.row_cost() } else { RowCost::default() };
        Arc::new(Self { id: new_id(), corpus: corpus.clone(), core: Arc::new(core), cost })
    }

    /// Starts these sequences' reads, if the corpus is read by ranges.
    pub fn will_need(self: &Arc<Self>, draws: &[Draw], counts: &Arc<Counts>) -> Result<Ticket> {
        self.ticket(if self.corpus.by_ranges() { draws } else { &[] }, counts, Start::Aside)
    }

    fn ticket(
        self: &Arc<Self>,
        draws: &[Draw],
        counts: &Arc<Counts>,
        start: Start,
    ) -> Result<Ticket> {
        let found = JOBS.get().find(self.id, draws);
        let new = draws.iter().zip(&found).filter(|(_, place)| place.is_none());
        let mut started =
            self.start(new.map(|(&draw, _)| draw).collect(), counts, start)?.0.into_iter();
        Ok(Ticket(found.into_iter().filter_map(|place| place.or_else(|| started.next())).collect()))
    }

    fn start(
        self: &Arc<Self>,
        draws: Arc<[Draw]>,
        counts: &Arc<Counts>,
        start: Start,
    ) -> Result<Ticket> {
        if draws.is_empty() {
            return Ok(Ticket(Vec::new()));
        }
        let (rows, cost) = (draws.len() as u64, self.cost);
        let memory = memory_for(cost.ranges.saturating_mul(rows), cost.bytes.saturating_mul(rows));
        let work = self.clone().fetch(draws.clone(), counts.clone());
        let job = JOBS.get().start(self.id, draws, memory, start, work)?;
        Ok(Ticket((0..rows as usize).map(|at| (job.clone(), at)).collect()))
    }

    async fn fetch(
        self: Arc<Self>,
        draws: Arc<[Draw]>,
        counts: Arc<Counts>,
    ) -> Result<Vec<Fetched>> {
        let choices = self.choose_all(&draws, &counts).await?;
        let wanted: Vec<_> = choices.iter().flat_map(Choice::ranges).collect();
        let mut read = read_all(&self.corpus.files, &wanted, &counts).await?.into_iter();
        let with_bytes = |choice: Choice| {
            let bytes = read.by_ref().take(choice.ranges().count()).collect();
            (choice, bytes)
        };
        Ok(choices.into_iter().map(with_bytes).collect())
    }

    async fn choose_all(&self, draws: &[Draw], counts: &Counts) -> Result<Vec<Choice>> {
        let (files, rows_a_turn) =
            (&self.corpus.files, TOKENS_A_TURN.div_ceil(self.core.seq_len()));
        let (mut view, mut choices, mut far) = (View::glancing(files), Vec::new(), Vec::new());
        for (at, &(index, lap)) in draws.iter().enumerate() {
            let choice = view.glance(|view| self.core.choose(view, index, lap))?;
            far.extend(choice.is_none().then_some(at));
            choices.push(choice.unwrap_or_default());
            if (at as u64 + 1).is_multiple_of(rows_a_turn) {
                view = View::glancing(files);
                tokio::task::yield_now().await;
            }
        }
        drop(view);
        let search = |at: usize| async move {
            let ((index, lap), places) = (draws[at], self.cost.index_places);
            let _turn = BUDGET.get().turn_to_search(places.saturating_mul(LINE)).await;
            let choice = View::new(files).settle(counts, |view| self.core.choose(view, index, lap));
            Ok::<_, Error>((at, choice.await?))
        };
        let mut found = stream::iter(far).map(search).buffer_unordered(SEARCHES_AT_ONCE);
        while let Some((at, choice)) = found.try_next().await? {
            choices[at] = choice;
        }
        Ok(choices)
    }

    /// Writes a row for each draw.
    pub fn fill<'a>(
        self: &Arc<Self>,
        draws: &[Draw],
        rows: impl Iterator<Item = Row<'a>>,
        counts: Option<&Arc<Counts>>,
        poll: Poll,
    ) -> Result<()> {
        if self.corpus.by_ranges() {
            let counts = counts.cloned().unwrap_or_default();
            let (ticket, own);
            ticket = self.ticket(draws, &counts, Start::Here)?;
            let fetched = match ticket.wait(poll) {
                // The failure may be that of another row, which was read ahead with one of these.
                Err(error) if is_of_one_row(&error) && ticket.has_other_rows(draws) => {
                    own = self.start(draws.into(), &counts, Start::Here)?;
                    own.wait(poll)?
                }
                outcome => outcome?,
            };
            for ((choice, bytes), row) in fetched.into_iter().zip(rows) {
                row.write(choice, bytes, self.core.marks());
            }
            return Ok(());
        }
        for (&draw, row) in draws.iter().zip(rows) {
            poll()?;
            let (choice, bytes) = self.fetch_here(draw, poll)?;
            row.write(&choice, &bytes, self.core.marks());
        }
        Ok(())
    }

    fn fetch_here(&self, (index, lap): Draw, poll: Poll) -> Result<(Choice, Vec<Local<'_>>)> {
        let files = &self.corpus.files;
        let choice = View::new(files).run(poll, |view| self.core.choose(view, index, lap))?;
        let mut read = Vec::with_capacity(16);
        for ByteRange { file, bytes } in choice.ranges() {
            let file = &files[file as usize];
            read.push(match file.held() {
                Some(held) => {
                    let bytes = &held[bytes.start as usize..bytes.end as usize];
                    core::prefetch(bytes);
                    Local::Mapped(bytes)
                }
                None => Local::Read(file.storage.retrying(poll, || file.read_here(bytes.clone()))?),
            });
        }
        Ok((choice, read))
    }
}
