//! How much has been read.

use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Default)]
pub struct Counts {
    requests: AtomicU64,
    bytes: AtomicU64,
    retries: AtomicU64,
}

impl Counts {
    /// The requests, the bytes that they gave, and how many of them were retries.
    pub fn totals(&self) -> (u64, u64, u64) {
        [&self.requests, &self.bytes, &self.retries].map(|n| n.load(Ordering::Relaxed)).into()
    }

    pub(crate) fn add_request(&self, is_retry: bool) {
        self.requests.fetch_add(1, Ordering::Relaxed);
        self.retries.fetch_add(is_retry.into(), Ordering::Relaxed);
    }

    pub(crate) fn add_bytes(&self, bytes: &[u8]) {
        self.bytes.fetch_add(bytes.len() as u64, Ordering::Relaxed);
    }
}
