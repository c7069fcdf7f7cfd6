//! Choose, read, write: the core's sequences, with the reading between.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::try_join_all;
use shardeck_core::Poll;
use shardeck_core::corpus::{self as core, ByteRange, Choice, Row};

use super::corpus::Corpus;
use super::view::View;
use crate::error::Result;
use crate::io::counts::Counts;
use crate::io::job::{Job, Jobs};
use crate::io::process::{PerProcess, new_id};
use crate::io::threads::THREADS;

/// An index and a lap.
type Draw = (u64, u64);
/// A choice, and the bytes of its ranges.
type Fetched = (Choice, Vec<Bytes>);

static JOBS: PerProcess<Jobs<Fetched>> = PerProcess::new(Jobs::new);

/// Keeps reads that were started early, and their bytes. Dropping it cancels them.
pub struct Ticket(Vec<Arc<Job<Fetched>>>);

impl Ticket {
    pub fn is_ready(&self) -> bool {
        self.0.iter().all(|job| job.is_ready())
    }

    /// Whether anybody else has asked for one of its sequences.
    pub fn was_used(&self) -> bool {
        self.0.iter().any(|job| job.was_used())
    }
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
}

impl Sequences {
    /// `core` must be over this corpus.
    pub fn new(corpus: &Corpus, core: core::Sequences) -> Arc<Self> {
        Arc::new(Self { id: new_id(), corpus: corpus.clone(), core: Arc::new(core) })
    }

    /// Starts these sequences' reads, if the corpus is read by ranges.
    pub fn will_need(self: &Arc<Self>, draws: &[Draw], counts: &Arc<Counts>) -> Result<Ticket> {
        let start = |&(index, lap): &Draw| {
            JOBS.get().find_or_start((self.id, index, lap), || {
                self.clone().fetch(index, lap, counts.clone())
            })
        };
        let draws = if self.corpus.by_ranges { draws } else { &[] };
        draws.iter().map(start).collect::<Result<_>>().map(Ticket)
    }

    async fn fetch(self: Arc<Self>, index: u64, lap: u64, counts: Arc<Counts>) -> Result<Fetched> {
        let files = &self.corpus.files;
        let view = View::new(files);
        let choice = view.settle(&counts, |view| self.core.choose(view, index, lap)).await?;
        let read = |ByteRange { file, bytes }| files[file as usize].read(bytes, &counts);
        let bytes = try_join_all(choice.ranges().map(read)).await?;
        Ok((choice, bytes))
    }

    /// Writes a row for each draw.
    pub fn fill<'a>(
        self: &Arc<Self>,
        draws: &[Draw],
        rows: impl Iterator<Item = Row<'a>>,
        counts: Option<&Arc<Counts>>,
        poll: Poll,
    ) -> Result<()> {
        if self.corpus.by_ranges {
            let ticket = self.will_need(draws, &counts.cloned().unwrap_or_default())?;
            let all = try_join_all(ticket.0.iter().map(|job| job.fetched()));
            for ((choice, bytes), row) in THREADS.get().wait(poll, all)?.into_iter().zip(rows) {
                row.write(choice, bytes, self.core.marks());
            }
            return Ok(());
        }
        for (&draw, row) in draws.iter().zip(rows) {
            poll()?;
            let (choice, bytes) = self.fetch_here(draw)?;
            row.write(&choice, &bytes, self.core.marks());
        }
        Ok(())
    }

    fn fetch_here(&self, (index, lap): Draw) -> Result<(Choice, Vec<Local<'_>>)> {
        let files = &self.corpus.files;
        let choice = View::new(files).run(|view| self.core.choose(view, index, lap))?;
        let mut read = Vec::with_capacity(16);
        for ByteRange { file, bytes } in choice.ranges() {
            let file = &files[file as usize];
            read.push(match file.held() {
                Some(held) => {
                    let bytes = &held[bytes.start as usize..bytes.end as usize];
                    core::prefetch(bytes);
                    Local::Mapped(bytes)
                }
                None => Local::Read(file.read_here(bytes)?),
            });
        }
        Ok((choice, read))
    }
}
