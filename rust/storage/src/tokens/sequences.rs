//! Choose, read, write: the core's sequences, with the reading between.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use shardeck_core::corpus::{self as core, ByteRange, Choice, Row, RowCost};
use shardeck_core::{Poll, Routed, Share};

use super::corpus::Corpus;
use super::view::{LINE, View};
use crate::error::{Error, Result};
use crate::io::budget::BUDGET;
use crate::io::counts::Counts;
use crate::io::job::{Draw, Jobs, Start};
use crate::io::process::{PerProcess, new_id};
use crate::io::ranges::{memory_for, read_all};
use crate::io::threads::THREADS;
use crate::io::tickets::{Reads, Rows, Ticket};

const SEARCHES_AT_ONCE: usize = 256;
/// After so many tokens' rows, a job lets others run.
const TOKENS_A_TURN: u64 = 1 << 18;

/// A choice, and the bytes of its ranges.
type Fetched = (Choice, Vec<Bytes>);

static JOBS: PerProcess<Jobs<Vec<Fetched>>> = PerProcess::new(Jobs::new);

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
    pub fn will_need(
        self: &Arc<Self>,
        draws: &[Draw],
        counts: &Arc<Counts>,
    ) -> Result<Box<dyn Ticket>> {
        let draws = if self.corpus.by_ranges() { draws } else { &[] };
        Ok(Box::new(Reads::of(self, draws, counts, Start::Aside)?))
    }

    /// Runs the core's search for each draw, in a corpus that is read by ranges.
    async fn search_all<T: Default>(
        &self,
        draws: &[Draw],
        counts: &Counts,
        search: impl Fn(&View, Draw) -> shardeck_core::Result<T> + Copy,
    ) -> Result<Vec<T>> {
        let (files, rows_a_turn) =
            (&self.corpus.files, TOKENS_A_TURN.div_ceil(self.core.seq_len()));
        let (mut view, mut answers, mut far) = (View::glancing(files), Vec::new(), Vec::new());
        for (at, &draw) in draws.iter().enumerate() {
            let answer = view.glance(|view| search(view, draw))?;
            far.extend(answer.is_none().then_some(at));
            answers.push(answer.unwrap_or_default());
            if (at as u64 + 1).is_multiple_of(rows_a_turn) {
                view = View::glancing(files);
                tokio::task::yield_now().await;
            }
        }
        drop(view);
        let settle = |at: usize| async move {
            let places = self.cost.index_places;
            let _turn = BUDGET.get().turn_to_search(places.saturating_mul(LINE)).await;
            let answer = View::new(files).settle(counts, move |view| search(view, draws[at]));
            Ok::<_, Error>((at, answer.await?))
        };
        let mut found = stream::iter(far).map(settle).buffer_unordered(SEARCHES_AT_ONCE);
        while let Some((at, answer)) = found.try_next().await? {
            answers[at] = answer;
        }
        Ok(answers)
    }

    /// Each slot's cost. It reads only indexes, and waits for all the sources at once.
    pub fn attention_costs(sources: &[Arc<Self>], routed: &Routed, poll: Poll) -> Result<Vec<f64>> {
        let (mut costs, mut far) = (vec![0.0; routed.slots()], Vec::new());
        for share in routed.shares() {
            let own = source_of(sources, &share)?;
            let cost = |view: &View, (index, lap)| own.core.attention_cost(view, index, lap);
            if own.corpus.by_ranges() {
                far.push(async move {
                    let found = own.search_all(share.draws, &Counts::default(), cost).await?;
                    Ok::<_, Error>(share.slots.iter().zip(found))
                });
                continue;
            }
            for (&slot, &draw) in share.slots.iter().zip(share.draws) {
                poll()?;
                costs[slot] = own.corpus.settle(poll, |view| cost(view, draw))?;
            }
        }
        if !far.is_empty() {
            let found = THREADS.get().wait(poll, try_join_all(far))?;
            found.into_iter().flatten().for_each(|(&slot, cost)| costs[slot] = cost);
        }
        Ok(costs)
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
            return Reads::with(self, draws, counts, poll, |fetched| {
                for ((choice, bytes), row) in fetched.into_iter().zip(rows) {
                    row.write(choice, bytes, self.core.marks());
                }
            });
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

pub fn source_of<'a>(sources: &'a [Arc<Sequences>], share: &Share) -> Result<&'a Arc<Sequences>> {
    sources.get(share.source).ok_or_else(|| Error::invalid(format!("no source {}", share.source)))
}

impl Rows for Sequences {
    type Row = Fetched;

    fn jobs() -> &'static Jobs<Vec<Fetched>> {
        JOBS.get()
    }

    fn id(&self) -> u64 {
        self.id
    }

    fn memory(&self, rows: u64) -> u64 {
        memory_for(self.cost.ranges.saturating_mul(rows), self.cost.bytes.saturating_mul(rows))
    }

    async fn fetch(
        self: Arc<Self>,
        draws: Arc<[Draw]>,
        counts: Arc<Counts>,
    ) -> Result<Vec<Fetched>> {
        let choose = |view: &View, (index, lap)| self.core.choose(view, index, lap);
        let choices = self.search_all(&draws, &counts, choose).await?;
        let wanted: Vec<_> = choices.iter().flat_map(Choice::ranges).collect();
        let mut read = read_all(&self.corpus.files, &wanted, &counts).await?.into_iter();
        let with_bytes = |choice: Choice| {
            let bytes = read.by_ref().take(choice.ranges().count()).collect();
            (choice, bytes)
        };
        Ok(choices.into_iter().map(with_bytes).collect())
    }
}
