//! All that holds a thread, a lock or a connection, and so must not be used across a fork.

use std::collections::HashMap;
use std::convert::Infallible;
use std::hash::Hash;
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use quick_cache::Weighter;
use quick_cache::sync::Cache;
use shardeck_core::Poll;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Semaphore;

use crate::{Error, Result, blocks, bucket, disk, job};

const THREADS: usize = 2;
/// Each holds a thread while it waits for a mount.
const DISK_READS: usize = 64;
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub(crate) struct Process {
    id: u32,
    runtime: LazyLock<std::io::Result<Runtime>>,
    pub disk_reads: Semaphore,
    pub open_files: disk::OpenFiles,
    pub blocks: blocks::Blocks,
    /// The files whose first use is being checked, so that many reads share one check.
    pub checks: Cache<u64, Result<()>>,
    pub clients: bucket::Clients,
    pub jobs: Mutex<HashMap<job::Key, std::sync::Weak<job::Job>>>,
}

/// A forked child gets one of its own, and never touches the parent's, whose locks may be held.
pub(crate) fn process() -> &'static Process {
    static CURRENT: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());
    let id = std::process::id();
    loop {
        let seen = CURRENT.load(Ordering::Acquire);
        // SAFETY: the pointer is null, or to a box that is never freed.
        if let Some(current) = unsafe { seen.as_ref() }.filter(|current| current.id == id) {
            return current;
        }
        let new = Box::into_raw(Box::new(Process {
            id,
            runtime: LazyLock::new(start_threads),
            disk_reads: Semaphore::new(DISK_READS),
            open_files: disk::OpenFiles::new(),
            blocks: blocks::Blocks::new(),
            checks: Cache::new(4096),
            clients: bucket::Clients::new(),
            jobs: Mutex::default(),
        }));
        let _ = CURRENT.compare_exchange(seen, new, Ordering::AcqRel, Ordering::Acquire);
    }
}

fn start_threads() -> std::io::Result<Runtime> {
    Builder::new_multi_thread().worker_threads(THREADS).thread_name("shardeck").enable_all().build()
}

impl Process {
    pub fn is_current(&self) -> bool {
        self.id == std::process::id()
    }

    pub fn runtime(&self) -> Result<&Runtime> {
        let refusal =
            |error| Error::invalid(format!("cannot start the threads that read: {error}"));
        self.runtime.as_ref().map_err(refusal)
    }

    /// Runs `work` on this thread. An error from `poll` cancels it.
    pub fn wait<T>(&self, poll: Poll, work: impl Future<Output = Result<T>>) -> Result<T> {
        let (runtime, mut work) = (self.runtime()?, std::pin::pin!(work));
        loop {
            // `poll` runs signal handlers, which may themselves read, so it is outside `block_on`.
            match runtime.block_on(async { tokio::time::timeout(POLL_INTERVAL, &mut work).await }) {
                Ok(outcome) => return outcome,
                Err(_) => poll()?,
            }
        }
    }
}

/// Those who want a value at the same time share one try. They share its failure too, or each would
/// sit out an outage in turn. Only a success is kept.
pub(crate) async fn shared<Key: Copy + Eq + Hash, Value: Clone>(
    cache: &Cache<Key, Result<Value>, impl Weighter<Key, Result<Value>> + Clone>,
    key: Key,
    work: impl Future<Output = Result<Value>>,
) -> Result<Value> {
    let Ok(outcome) =
        cache.get_or_insert_async(&key, async { Ok::<_, Infallible>(work.await) }).await;
    outcome.inspect_err(|_| drop(cache.remove_if(&key, Result::is_err)))
}

/// A number that no other object of this process, or of its parents, has.
pub(crate) fn new_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

pub(crate) fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}
