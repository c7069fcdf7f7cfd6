//! One corpus's way to its files.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use shardeck_core::Poll;

use crate::Result;
use crate::bucket::{Settings, Url};
use crate::error::Location;
use crate::process::process;

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// Every file is mapped.
    Maps,
    /// Files are mapped within the process's budget, and the rest are read where they are needed.
    MapsWithinBudget,
    /// Nothing is mapped, and reads run side by side. A URL needs this.
    Ranges,
}

pub struct Storage {
    pub access: Access,
    pub(crate) settings: Settings,
    /// The folder that keeps blocks of indexes.
    pub(crate) cache: Option<PathBuf>,
}

impl Storage {
    pub fn new(
        access: Access,
        options: BTreeMap<String, String>,
        cache: Option<PathBuf>,
    ) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            access,
            settings: Settings::new(options, access == Access::Ranges)?,
            cache,
        }))
    }

    /// The names of the files in a bucket's folder, and those of its folders.
    pub fn list(&self, folder: &Location, poll: Poll) -> Result<(Vec<String>, Vec<String>)> {
        process().wait(poll, Url::parse(folder)?.list(&self.settings))
    }
}

/// What a read gave, and what it showed of the file.
pub(crate) struct Answer {
    pub bytes: Bytes,
    pub size: u64,
    /// A hash of the file's tag or time, which changes when the file does. It is never 0.
    pub version: u64,
}

/// That of a file whose server gives neither.
pub(crate) const UNKNOWN_VERSION: u64 = 2;

pub(crate) fn version_from(words: &[u8]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(words) | 1
}

/// It fails, and does not abort, if a document is larger than memory.
pub(crate) fn room_for(range: &Range<u64>) -> Result<Vec<u8>> {
    let (mut bytes, len) = (Vec::new(), range.end - range.start);
    bytes.try_reserve_exact(len as usize).map_err(|_| shardeck_core::Error::OutOfMemory(len))?;
    Ok(bytes)
}

/// The part of a range that a file of this size has.
pub(crate) fn clipped(range: &Range<u64>, size: u64) -> Range<u64> {
    range.start.min(size)..range.end.min(size)
}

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
