//! Reads that are started ahead of a batch, and found again by its draws.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::future::try_join_all;
use shardeck_core::Poll;

use super::counts::Counts;
use super::job::{Draw, Jobs, Place, Start};
use super::threads::THREADS;
use crate::error::{Error, Fault, Result};

/// Keeps reads that were started early, and their bytes. Dropping it cancels them.
pub trait Ticket: Send + Sync {
    fn is_ready(&self) -> bool;

    /// Whether anybody else has asked for one of its rows.
    fn was_used(&self) -> bool;
}

/// A dataset whose rows are read by ranges.
pub(crate) trait Rows: Sized + 'static {
    type Row: Send + Sync;

    fn jobs() -> &'static Jobs<Vec<Self::Row>>;

    fn id(&self) -> u64;

    /// About what so many rows hold.
    fn memory(&self, rows: u64) -> u64;

    fn fetch(
        self: Arc<Self>,
        draws: Arc<[Draw]>,
        counts: Arc<Counts>,
    ) -> impl Future<Output = Result<Vec<Self::Row>>> + Send + 'static;
}

/// Where each of some draws is being read.
pub(crate) struct Reads<Of: Rows>(Vec<Place<Vec<Of::Row>>>);

impl<Of: Rows> Ticket for Reads<Of> {
    fn is_ready(&self) -> bool {
        self.0.iter().all(|(job, _)| job.is_ready())
    }

    fn was_used(&self) -> bool {
        self.0.iter().any(|(job, _)| job.was_used())
    }
}

impl<Of: Rows> Reads<Of> {
    /// It starts those that are not under way.
    pub fn of(rows: &Arc<Of>, draws: &[Draw], counts: &Arc<Counts>, start: Start) -> Result<Self> {
        let found = Of::jobs().find(rows.id(), draws);
        let new = draws.iter().zip(&found).filter(|(_, place)| place.is_none());
        let new = new.map(|(&draw, _)| draw).collect();
        let mut started = Self::start(rows, new, counts, start)?.0.into_iter();
        Ok(Self(found.into_iter().filter_map(|place| place.or_else(|| started.next())).collect()))
    }

    fn start(
        rows: &Arc<Of>,
        draws: Arc<[Draw]>,
        counts: &Arc<Counts>,
        start: Start,
    ) -> Result<Self> {
        let count = draws.len();
        if count == 0 {
            return Ok(Self(Vec::new()));
        }
        let work = rows.clone().fetch(draws.clone(), counts.clone());
        let job = Of::jobs().start(rows.id(), draws, rows.memory(count as u64), start, work)?;
        Ok(Self((0..count).map(|at| (job.clone(), at)).collect()))
    }

    /// Waits for each draw's row, and hands them all to `take`.
    pub fn with<T>(
        rows: &Arc<Of>,
        draws: &[Draw],
        counts: Option<&Arc<Counts>>,
        poll: Poll,
        take: impl FnOnce(Vec<&Of::Row>) -> T,
    ) -> Result<T> {
        let counts = counts.cloned().unwrap_or_default();
        let reads = Self::of(rows, draws, &counts, Start::Here)?;
        match reads.wait(poll) {
            // The failure may be that of another row, which was read ahead with one of these.
            Err(error) if is_of_one_row(&error) && reads.has_other_rows(draws) => {
                Self::start(rows, draws.into(), &counts, Start::Here)?.wait(poll).map(take)
            }
            outcome => outcome.map(take),
        }
    }

    fn has_other_rows(&self, draws: &[Draw]) -> bool {
        let draws: HashSet<_> = draws.iter().collect();
        let firsts = self.0.chunk_by(|a, b| Arc::ptr_eq(&a.0, &b.0)).map(|same| &same[0].0);
        firsts.flat_map(|job| &*job.draws).any(|draw| !draws.contains(draw))
    }

    fn wait(&self, poll: Poll) -> Result<Vec<&Of::Row>> {
        let rows = self.0.iter().map(|(job, at)| async { Ok(&job.fetched().await?[*at]) });
        THREADS.get().wait(poll, try_join_all(rows))
    }
}

fn is_of_one_row(error: &Error) -> bool {
    let is_outage = matches!(error, Error::Read { fault: Fault::Unreachable, .. });
    !is_outage && !matches!(error, Error::Core(shardeck_core::Error::Interrupted))
}
