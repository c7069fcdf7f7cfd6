//! What a disk and a bucket both give for a range.

use std::ops::Range;

use bytes::Bytes;

use crate::error::Result;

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
