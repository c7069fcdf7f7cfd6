//! One sequence's reads, running beside others.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use futures_util::FutureExt;
use shardeck_core::corpus::Choice;
use tokio::sync::SetOnce;
use tokio::task::AbortHandle;

use crate::process::{Process, lock, process};
use crate::{Error, Result};

/// The number of a `Sequences`, an index and a lap.
pub(crate) type Key = (u64, u64, u64);
/// A choice, and the bytes of its ranges.
pub(crate) type Fetched = (Choice, Vec<Bytes>);

/// It runs, and others can find it, for as long as anybody holds it.
pub(crate) struct Job {
    key: Key,
    process: &'static Process,
    task: Option<AbortHandle>,
    outcome: Arc<SetOnce<Result<Fetched>>>,
    was_used: AtomicBool,
}

impl Job {
    /// The job that has this key, unless it has failed: the store may have recovered since.
    pub fn find_or_start<Work>(key: Key, work: impl FnOnce() -> Work) -> Result<Arc<Self>>
    where
        Work: Future<Output = Result<Fetched>> + Send + 'static,
    {
        let process = process();
        let found = lock(&process.jobs).get(&key).and_then(|job| job.upgrade());
        if let Some(job) = found {
            job.was_used.store(true, Ordering::Relaxed);
            if !matches!(job.outcome.get(), Some(Err(_))) {
                return Ok(job);
            }
        }
        let (outcome, work) = (Arc::new(SetOnce::new()), AssertUnwindSafe(work()).catch_unwind());
        let shared = outcome.clone();
        let task = process.runtime()?.spawn(async move {
            // Otherwise a bug would leave the loop waiting for ever.
            let panicked = |_| Err(Error::invalid("a bug in shardeck ended a read".into()));
            let _ = shared.set(work.await.unwrap_or_else(panicked));
        });
        let (task, was_used) = (Some(task.abort_handle()), false.into());
        let job = Arc::new(Self { key, process, task, outcome, was_used });
        lock(&process.jobs).insert(key, Arc::downgrade(&job));
        Ok(job)
    }

    pub fn is_ready(&self) -> bool {
        self.outcome.initialized()
    }

    pub async fn fetched(&self) -> Result<&Fetched> {
        self.outcome.wait().await.as_ref().map_err(Error::clone)
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        let task = self.task.take();
        if !self.process.is_current() {
            return std::mem::forget(task);
        }
        task.iter().for_each(AbortHandle::abort);
        let mut jobs = lock(&self.process.jobs);
        if jobs.get(&self.key).is_some_and(|job| job.strong_count() == 0) {
            jobs.remove(&self.key);
        }
    }
}

/// Keeps reads that were started early, and their bytes. Dropping it cancels them.
pub struct Ticket(pub(crate) Vec<Arc<Job>>);

impl Ticket {
    pub fn is_ready(&self) -> bool {
        self.0.iter().all(|job| job.is_ready())
    }

    /// Whether anybody else has asked for one of its sequences.
    pub fn was_used(&self) -> bool {
        self.0.iter().any(|job| job.was_used.load(Ordering::Relaxed))
    }
}
