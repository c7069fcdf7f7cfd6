//! The process's budget of memory for reads: for the bytes that they hold, and for their searches.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::sync::{Semaphore, SemaphorePermit};

use super::process::PerProcess;

pub const DEFAULT_BUDGET: u64 = 256 << 20;
/// Searches have one part in so many.
const PARTS: u64 = 4;
const SEARCH_PERMITS: u32 = 1024;

pub static BUDGET: PerProcess<Budget> = PerProcess::new(|| Budget {
    limit: DEFAULT_BUDGET.into(),
    held: 0.into(),
    searches: Semaphore::new(SEARCH_PERMITS as usize),
});

pub struct Budget {
    limit: AtomicU64,
    held: AtomicU64,
    searches: Semaphore,
}

impl Budget {
    pub fn set_limit(&self, bytes: u64) {
        self.limit.store(bytes, Relaxed);
    }

    /// What further reads may hold. It is below 0 if reads that were needed at once took more.
    pub fn room(&self) -> i128 {
        let limit = self.limit.load(Relaxed);
        i128::from(limit - limit / PARTS) - i128::from(self.held.load(Relaxed))
    }

    pub(crate) fn charge(&'static self, bytes: u64) -> Charge {
        self.held.fetch_add(bytes, Relaxed);
        Charge { budget: self, bytes }
    }

    /// A search that is larger than all that searches may take runs alone.
    pub(crate) async fn turn_to_search(&self, bytes: u64) -> Option<SemaphorePermit<'_>> {
        let a_permit = (self.limit.load(Relaxed) / PARTS / u64::from(SEARCH_PERMITS)).max(1);
        let permits = bytes.div_ceil(a_permit).min(SEARCH_PERMITS.into());
        self.searches.acquire_many(permits as u32).await.ok()
    }
}

pub(crate) struct Charge {
    budget: &'static Budget,
    bytes: u64,
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.held.fetch_sub(self.bytes, Relaxed);
    }
}
