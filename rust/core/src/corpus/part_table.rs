//! Which part holds a document.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use super::{Part, Supply, Window};
use crate::Result;
use crate::error::{MAX_LEN, check_range};

/// A window of each part, end to end.
pub(super) struct PartTable {
    pub parts: Arc<[Part]>,
    /// The documents and the tokens before each part, and then in all.
    pub before: Vec<(u64, u64)>,
    /// The documents and the tokens that each part has before its window.
    pub skipped: Vec<(u64, u64)>,
    /// The part that holds document `i << bucket_bits`, so that many parts cost no long search.
    buckets: Vec<usize>,
    bucket_bits: u32,
    /// How often `sweep` has been called, and the part that it has come to.
    sweeps: (AtomicU64, AtomicUsize),
}

impl PartTable {
    pub fn new(parts: Arc<[Part]>, windows: &[Window]) -> Result<Self> {
        let count = parts.len() as u64;
        check_range("the number of windows", windows.len() as u64, count, count)?;
        let mut before = vec![(0, 0)];
        let (mut documents, mut tokens) = (0u64, 0u64);
        for (part, window) in parts.iter().zip(windows) {
            part.check_window(window)?;
            documents = documents.saturating_add(window.documents.end - window.documents.start);
            tokens = tokens.saturating_add(window.tokens.end - window.tokens.start);
            check_range("a corpus's documents and tokens", documents.max(tokens), 0, MAX_LEN)?;
            before.push((documents, tokens));
        }
        let bucket_bits = (documents / count.max(1)).max(1).ilog2();
        let buckets = (0..=(documents >> bucket_bits) + 1)
            .map(|bucket| before.partition_point(|&(first, _)| first <= bucket << bucket_bits) - 1)
            .collect();
        let skipped =
            windows.iter().map(|each| (each.documents.start, each.tokens.start)).collect();
        Ok(Self { parts, before, skipped, buckets, bucket_bits, sweeps: Default::default() })
    }

    pub fn documents(&self) -> u64 {
        self.before[self.parts.len()].0
    }

    pub fn tokens(&self) -> u64 {
        self.before[self.parts.len()].1
    }

    /// The tokens before a document.
    #[inline(always)]
    pub fn start(&self, supply: &impl Supply, document: u64) -> Result<u64> {
        let (at, within) = self.find(document);
        // With no index, a window starts inside its part's one document.
        let start = self.parts[at].start(supply, within)?.saturating_sub(self.skipped[at].1);
        Ok(self.before[at].1 + start)
    }

    /// Checks a little more of the indexes, in order. Documents that pass are then found with one
    /// miss of the CPU's cache and not three. It begins once those misses have cost as much as the
    /// whole check will, so a rank that reads little of a large corpus never pays for it.
    pub fn sweep(&self, supply: &impl Supply) {
        const DOCUMENTS_A_CALL: usize = 1024;
        const LEAST_CALLS: u64 = 1024;
        const DOCUMENTS_THAT_A_CALL_REPAYS: u64 = 1024;
        let (calls, next) = &self.sweeps;
        let at = next.load(Relaxed);
        if let Some(part) = self.parts.get(at)
            && calls.fetch_add(1, Relaxed)
                >= LEAST_CALLS.max(self.documents() / DOCUMENTS_THAT_A_CALL_REPAYS)
            && !part.sweep::<DOCUMENTS_A_CALL>(supply)
        {
            next.fetch_max(at + 1, Relaxed);
        }
    }

    /// The part that holds a token, and the token's number there.
    pub fn find_token(&self, token: u64) -> (usize, u64) {
        let part = self.before.partition_point(|&(_, first)| first <= token) - 1;
        (part, token - self.before[part].1 + self.skipped[part].1)
    }

    /// The part that holds a document, and the document's number there.
    #[inline(always)]
    pub fn find(&self, document: u64) -> (usize, u64) {
        if self.parts.len() == 1 {
            return (0, document + self.skipped[0].0);
        }
        let bucket = (document >> self.bucket_bits) as usize;
        let (first, last) = (self.buckets[bucket], self.buckets[bucket + 1]);
        let later = &self.before[first + 1..last + 1];
        let part = first + later.partition_point(|&(start, _)| start <= document);
        (part, document - self.before[part].0 + self.skipped[part].0)
    }
}
