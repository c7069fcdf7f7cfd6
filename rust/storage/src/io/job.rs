//! One batch's reads, running beside others. Each of its items can be found by itself.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, Weak};

use futures_util::FutureExt;
use rustc_hash::FxHashMap;
use tokio::sync::SetOnce;
use tokio::task::AbortHandle;

use super::budget::{BUDGET, Budget, Charge};
use super::process::lock;
use super::threads::{THREADS, Threads};
use crate::error::{Error, Result};

/// An index and a lap.
pub(crate) type Draw = (u64, u64);
/// With the number of its dataset.
type Key = (u64, Draw);
/// A job, and a draw's place among its own.
pub(crate) type Place<T> = (Arc<Job<T>>, usize);
type WeakPlace<T> = (Weak<Job<T>>, usize);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Start {
    Aside,
    /// On this thread, until it must wait. To wake another takes longer than a warm row does.
    Here,
}

/// The jobs of one process that give a `T`. It belongs in a `PerProcess`.
pub(crate) struct Jobs<T: 'static> {
    held: Mutex<FxHashMap<Key, WeakPlace<T>>>,
    threads: &'static Threads,
    budget: &'static Budget,
}

impl<T: Send + Sync> Jobs<T> {
    pub fn new() -> Self {
        Self { held: Mutex::default(), threads: THREADS.get(), budget: BUDGET.get() }
    }

    /// The job that has each draw, unless it has failed: the store may have recovered since.
    pub fn find(&self, dataset: u64, draws: &[Draw]) -> Vec<Option<Place<T>>> {
        let held = lock(&self.held);
        let place =
            |&draw| held.get(&(dataset, draw)).and_then(|(job, at)| Some((job.upgrade()?, *at)));
        let mut found: Vec<_> = draws.iter().map(place).collect();
        drop(held); // A job takes the lock when it is dropped.
        for place in &mut found {
            place.iter().for_each(|(job, _)| job.was_used.store(true, Ordering::Relaxed));
            place.take_if(|(job, _)| matches!(job.outcome.get(), Some(Err(_))));
        }
        found
    }

    /// `memory` counts against the budget for as long as the job is held.
    pub fn start(
        &'static self,
        dataset: u64,
        draws: Arc<[Draw]>,
        memory: u64,
        start: Start,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<Arc<Job<T>>> {
        let (outcome, work) = (Arc::new(SetOnce::new()), AssertUnwindSafe(work).catch_unwind());
        let shared = outcome.clone();
        let mut work = Box::pin(async move {
            // Otherwise a bug would leave the loop waiting for ever.
            let panicked = |_| Err(Error::invalid("a bug in shardeck ended a read".into()));
            let _ = shared.set(work.await.unwrap_or_else(panicked));
        });
        let runtime = self.threads.runtime()?;
        let is_done = start == Start::Here && {
            let _inside = runtime.enter();
            (&mut work).now_or_never().is_some()
        };
        let task = (!is_done).then(|| runtime.spawn(work).abort_handle());
        let (was_used, _charge) = (false.into(), self.budget.charge(memory));
        let job = Arc::new(Job { dataset, draws, jobs: self, task, outcome, was_used, _charge });
        let entry = |(at, &draw)| ((dataset, draw), (Arc::downgrade(&job), at));
        lock(&self.held).extend(job.draws.iter().enumerate().map(entry));
        Ok(job)
    }
}

/// It runs, and others can find it, for as long as anybody holds it.
pub(crate) struct Job<T: 'static> {
    dataset: u64,
    pub draws: Arc<[Draw]>,
    jobs: &'static Jobs<T>,
    task: Option<AbortHandle>,
    outcome: Arc<SetOnce<Result<T>>>,
    was_used: AtomicBool,
    _charge: Charge,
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
        for key in self.draws.iter().map(|&draw| (self.dataset, draw)) {
            if jobs.get(&key).is_some_and(|(job, _)| job.strong_count() == 0) {
                jobs.remove(&key);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::sync::oneshot;

    use super::*;
    use crate::testing::{assert_fails, wait};

    const DRAWS: [Draw; 2] = [(5, 0), (6, 1)];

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
        let first = jobs.start(0, DRAWS.into(), 0, Start::Here, endless).unwrap();
        let (second, at) = jobs.find(0, &DRAWS[1..]).pop().flatten().unwrap();
        assert!(Arc::ptr_eq(&first, &second) && at == 1 && !first.is_ready());
        assert!(jobs.find(1, &DRAWS).iter().all(Option::is_none));
        drop(first);
        assert_eq!(lock(&jobs.held).len(), 2);
        drop(second);
        assert!(lock(&jobs.held).is_empty());
        let ended =
            wait(async { Ok(tokio::time::timeout(Duration::from_secs(60), receiver).await) });
        assert!(ended.unwrap().is_ok(), "the work still runs");
    }

    #[test]
    fn a_job_that_panicked_is_an_error_and_is_started_again() {
        let jobs = jobs();
        let failed =
            jobs.start(0, DRAWS.into(), 0, Start::Aside, async { panic!("on purpose") }).unwrap();
        assert_fails(wait(failed.fetched()), "a bug in shardeck");
        assert!(jobs.find(0, &DRAWS).iter().all(Option::is_none));
        let again = jobs.start(0, DRAWS.into(), 0, Start::Here, async { Ok(7) }).unwrap();
        drop(failed);
        assert_eq!((*wait(again.fetched()).unwrap(), lock(&jobs.held).len()), (7, 2));
    }
}
