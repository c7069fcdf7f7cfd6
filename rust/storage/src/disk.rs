//! Local files: positioned reads, a bounded pool of open files, and a budget for maps.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::UNIX_EPOCH;
use std::{fs, io};

use bytes::Bytes;
use memmap2::Mmap;
use positioned_io::ReadAt;

use crate::error::Location;
use crate::storage::{Answer, clipped, room_for, version_from};
use crate::{Content, Error, Result};

const MOST_OPEN: u64 = 4096;
/// A page table takes 1/512 of what it maps, so these two keep all of them under 48 MiB.
const MOST_MAPPED_OF_INDEXES: u64 = 16 << 30;
const MOST_MAPPED_OF_TOKENS: u64 = 8 << 30;
/// Of each of the two kinds. Linux allows a process 65,530 in all.
const MOST_MAPS: u64 = 1 << 14;

pub(crate) struct Handle {
    file: fs::File,
    location: Location,
    /// As it was on opening.
    pub status: fs::Metadata,
}

impl Handle {
    pub fn open(location: &Location) -> Result<Self> {
        let failed = |error| Error::of_disk(location, &error);
        // Opening a pipe would wait for ever.
        if !fs::metadata(location).map_err(failed)?.is_file() {
            return Err(Error::invalid(format!("{} is not a regular file", location.display())));
        }
        let file = fs::File::open(location).map_err(failed)?;
        // It is only advice: where it is refused, reads still work.
        #[cfg(target_os = "linux")]
        let _ = rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::Random);
        Ok(Self { status: file.metadata().map_err(failed)?, file, location: location.clone() })
    }

    /// It changes when the file is written, but also when it is touched.
    pub fn stamp(&self) -> u64 {
        version_of(&self.status)
    }

    /// A hash of a few runs of bytes, up to the file's end.
    pub fn sample(&self) -> Result<u64> {
        const RUNS: u64 = 4;
        const RUN: u64 = 512;
        let size = self.status.len();
        let ends = (1..=RUNS).map(|run| size - size / RUNS * (RUNS - run));
        let runs = ends.map(|end| self.read(end.saturating_sub(RUN)..end));
        Ok(version_from(&runs.collect::<Result<Vec<_>>>()?.concat()))
    }

    /// All of a range, or an error.
    pub fn read(&self, range: Range<u64>) -> Result<Bytes> {
        let mut bytes = room_for(&range)?;
        bytes.resize((range.end - range.start) as usize, 0);
        let outcome = self.file.read_exact_at(range.start, &mut bytes);
        outcome.map(|()| bytes.into()).map_err(|error| Error::of_disk(&self.location, &error))
    }

    /// What the file has of a range. It looks at the file afterwards, to notice an edit.
    pub fn answer(&self, range: &Range<u64>) -> Result<Answer> {
        let bytes = self.read(clipped(range, self.status.len()))?;
        let now = self.file.metadata().map_err(|error| Error::of_disk(&self.location, &error))?;
        Ok(Answer { bytes, size: now.len(), version: version_of(&now) })
    }

    pub fn map(&self) -> io::Result<Map> {
        // SAFETY: a file must not change while it is mapped, which the docs ask of the user.
        // Whatever is read from it is checked before it is used as an offset.
        Ok(Map { map: unsafe { Mmap::map(&self.file) }?, _charge: None })
    }

    /// None if the budget is spent, or the file system refuses.
    pub fn map_within_budget(&self, content: Content) -> Option<Map> {
        let charge = Charge::new(content, self.status.len())?;
        Some(Map { _charge: Some(charge), ..self.map().ok()? })
    }
}

/// Not the inode, whose number some mounts make up anew.
fn version_of(status: &fs::Metadata) -> u64 {
    let age = status.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    version_from(&age.unwrap_or_default().as_nanos().to_le_bytes())
}

/// By the number of their `File`.
pub(crate) struct OpenFiles(pub quick_cache::sync::Cache<u64, Arc<Handle>>);

impl OpenFiles {
    pub fn new() -> Self {
        #[cfg(unix)]
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        #[cfg(not(unix))]
        let limit: Option<u64> = None;
        // The rest of the process's descriptors are for connections, and for the user.
        let most = limit.map_or(MOST_OPEN, |limit| (limit / 4).clamp(1, MOST_OPEN));
        Self(quick_cache::sync::Cache::new(most as usize))
    }
}

/// It keeps no descriptor open.
pub(crate) struct Map {
    map: Mmap,
    _charge: Option<Charge>,
}

impl AsRef<[u8]> for Map {
    fn as_ref(&self) -> &[u8] {
        &self.map
    }
}

impl Map {
    /// Reading ahead of a shuffled document would fetch a hundred pages that nobody wants.
    pub fn expect_random_reads(&self) {
        #[cfg(unix)]
        let _ = self.map.advise(memmap2::Advice::Random);
    }
}

struct Charge {
    account: &'static AtomicU64,
    bytes: u64,
}

impl Charge {
    fn new(content: Content, bytes: u64) -> Option<Self> {
        static FOR_INDEXES: AtomicU64 = AtomicU64::new(MOST_MAPPED_OF_INDEXES);
        static FOR_TOKENS: AtomicU64 = AtomicU64::new(MOST_MAPPED_OF_TOKENS);
        let (account, budget) = match content {
            Content::Index => (&FOR_INDEXES, MOST_MAPPED_OF_INDEXES),
            Content::Tokens => (&FOR_TOKENS, MOST_MAPPED_OF_TOKENS),
        };
        let bytes = bytes.max(budget / MOST_MAPS);
        let order = Ordering::Relaxed;
        account.fetch_update(order, order, |left| left.checked_sub(bytes)).ok()?;
        Some(Self { account, bytes })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.account.fetch_add(self.bytes, Ordering::Relaxed);
    }
}
