//! One item's reads, running beside others.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use futures_util::FutureExt;
use tokio::sync::SetOnce;
use tokio::task::AbortHandle;

use super::process::lock;
use super::threads::{THREADS, Threads};
use crate::error::{Error, Result};

/// The number of a dataset, an index and a lap.
type Key = (u64, u64, u64);

/// The jobs of one process that give a `T`. It belongs in a `PerProcess`.
pub(crate) struct Jobs<T: 'static> {
    held: Mutex<HashMap<Key, Weak<Job<T>>>>,
    threads: &'static Threads,
}

impl<T: Send + Sync> Jobs<T> {
    pub fn new() -> Self {
        Self { held: Mutex::default(), threads: THREADS.get() }
    }

    /// The job that has this key, unless it has failed: the store may have recovered since.
    pub fn find_or_start<Work>(
        &'static self,
        key: Key,
        work: impl FnOnce() -> Work,
    ) -> Result<Arc<Job<T>>>
    where
        Work: Future<Output = Result<T>> + Send + 'static,
    {
        let found = lock(&self.held).get(&key).and_then(|job| job.upgrade());
        if let Some(job) = found {
            job.was_used.store(true, Ordering::Relaxed);
            if !matches!(job.outcome.get(), Some(Err(_))) {
                return Ok(job);
            }
        }
        let (outcome, work) = (Arc::new(SetOnce::new()), AssertUnwindSafe(work()).catch_unwind());
        let shared = outcome.clone();
        let task = self.threads.runtime()?.spawn(async move {
            // Otherwise a bug would leave the loop waiting for ever.
            let panicked = |_| Err(Error::invalid("a bug in shardeck ended a read".into()));
            let _ = shared.set(work.await.unwrap_or_else(panicked));
        });
        let (task, was_used) = (Some(task.abort_handle()), false.into());
        let job = Arc::new(Job { key, jobs: self, task, outcome, was_used });
        lock(&self.held).insert(key, Arc::downgrade(&job));
        Ok(job)
    }
}

/// It runs, and others can find it, for as long as anybody holds it.
pub(crate) struct Job<T: 'static> {
    key: Key,
    jobs: &'static Jobs<T>,
    task: Option<AbortHandle>,
    outcome: Arc<SetOnce<Result<T>>>,
    was_used: AtomicBool,
}

impl<T> Job<T> {
    /// Whether anybody but its starter has asked for it.
    pub fn was_used(&self) -> bool {
        self.was_used.load(Ordering::Relaxed)
    }

    pub fn is_ready(&self) -> bool {
        self.outcome.initialized()
    }

    pub async fn fetched(&self) -> Result<&T> {
        self.outcome.wait().await.as_ref().map_err(Error::clone)
    }
}

impl<T> Drop for Job<T> {
    fn drop(&mut self) {
        let task = self.task.take();
        if !self.jobs.threads.are_ours() {
            return std::mem::forget(task);
        }
        task.iter().for_each(AbortHandle::abort);
        let mut jobs = lock(&self.jobs.held);
        if jobs.get(&self.key).is_some_and(|job| job.strong_count() == 0) {
            jobs.remove(&self.key);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::sync::oneshot;

    use super::*;
    use crate::testing::{assert_fails, wait};

    const KEY: Key = (0, 0, 0);

    fn jobs() -> &'static Jobs<u32> {
        Box::leak(Box::new(Jobs::new()))
    }

    #[test]
    fn the_last_holder_cancels_a_job_and_frees_its_key() {
        let (jobs, (sender, receiver)) = (jobs(), oneshot::channel::<()>());
        let endless = async move {
            let _dropped_with_the_work = sender;
            std::future::pending().await
        };
        let first = jobs.find_or_start(KEY, || endless).unwrap();
        let second = jobs.find_or_start(KEY, || async { Ok(0) }).unwrap();
        assert!(Arc::ptr_eq(&first, &second) && !first.is_ready());
        drop(first);
        assert_eq!(lock(&jobs.held).len(), 1);
        drop(second);
        assert!(lock(&jobs.held).is_empty());
        let ended =
            wait(async { Ok(tokio::time::timeout(Duration::from_secs(60), receiver).await) });
        assert!(ended.unwrap().is_ok(), "the work still runs");
    }

    #[test]
    fn a_job_that_panicked_is_an_error_and_is_started_again() {
        let jobs = jobs();
        let failed = jobs.find_or_start(KEY, || async { panic!("on purpose") }).unwrap();
        assert_fails(wait(failed.fetched()), "a bug in shardeck");
        let again = jobs.find_or_start(KEY, || async { Ok(7) }).unwrap();
        drop(failed);
        assert_eq!((*wait(again.fetched()).unwrap(), lock(&jobs.held).len()), (7, 1));
    }
}
