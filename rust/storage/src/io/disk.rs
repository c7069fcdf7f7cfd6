//! Local files: positioned reads, and a bounded pool of open files.

use std::fs;
use std::ops::Range;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use bytes::Bytes;
use positioned_io::ReadAt;
use quick_cache::sync::Cache;
use tokio::sync::Semaphore;

use super::answer::{Answer, clipped, room_for, version_from};
use super::process::PerProcess;
use super::threads::{THREADS, Threads};
use crate::error::{Error, Location, Result};

const MOST_OPEN: u64 = 4096;
/// Each holds a thread while it waits for a mount.
const READS_AT_ONCE: usize = 64;

pub(super) static DISKS: PerProcess<Disks> = PerProcess::new(Disks::new);

pub(super) struct Disks {
    /// By the number of their `File`.
    pub open_files: Cache<u64, Arc<Handle>>,
    pub turns: Semaphore,
    pub threads: &'static Threads,
}

impl Disks {
    fn new() -> Self {
        #[cfg(unix)]
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
        #[cfg(not(unix))]
        let limit: Option<u64> = None;
        // The rest of the process's descriptors are for connections, and for the user.
        let most = limit.map_or(MOST_OPEN, |limit| (limit / 4).clamp(1, MOST_OPEN));
        let (open_files, turns) = (Cache::new(most as usize), Semaphore::new(READS_AT_ONCE));
        Self { open_files, turns, threads: THREADS.get() }
    }
}

pub(super) struct Handle {
    pub file: fs::File,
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
}

/// Not the inode, whose number some mounts make up anew.
fn version_of(status: &fs::Metadata) -> u64 {
    let age = status.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    version_from(&age.unwrap_or_default().as_nanos().to_le_bytes())
}
