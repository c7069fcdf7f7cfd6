//! A file that a dataset expects, and the checks that it is still that file.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use bytes::Bytes;
use futures_util::future::join;
use once_cell::race::OnceBox;
use quick_cache::sync::Cache;

use super::answer::{Answer, room_for};
use super::bucket;
use super::bucket::url::Url;
use super::counts::Counts;
use super::disk::{DISKS, Disks, Handle};
use super::maps::{Content, Map};
use super::process::{PerProcess, new_id};
use super::retries::{Patience, Retries};
use super::shared::shared;
use super::storage::{Access, Storage};
use crate::error::{Error, Fault, Location, Result};

/// A file's checksum is the CRC-32 of so many bytes at its start. Manifests hold it.
pub(crate) const HEAD: u64 = 4096;
/// A longer read goes in pieces, each of which a slow link can finish in time.
pub(super) const LONGEST_READ: u64 = 4 << 20;
/// Of a mount's bytes, in place of a map.
const LONGEST_COPY: u64 = 1 << 30;

pub(super) const REPLACED: &str = "it has been written or replaced";

/// The files whose first use is being checked, so that many reads share one check.
static CHECKS: PerProcess<Cache<u64, Result<()>>> = PerProcess::new(|| Cache::new(4096));

struct Held {
    bytes: Bytes,
    map: Option<Arc<Map>>,
}

struct SharedMap(Arc<Map>);

impl AsRef<[u8]> for SharedMap {
    fn as_ref(&self) -> &[u8] {
        (*self.0).as_ref()
    }
}

/// It has no lock, so a forked child may use it.
pub struct File {
    held: OnceBox<Held>,
    pub(crate) id: u64,
    pub location: Location,
    pub size: u64,
    pub checksum: u32,
    pub(crate) content: Content,
    pub(crate) storage: Arc<Storage>,
    /// That of the file which passed the check, or 0 before its first use. By ranges it is what each
    /// answer shows. Otherwise it is a sample of the bytes, so that a file may be touched or copied.
    version: AtomicU64,
    /// Where it is kept instead, if a loader's workers must tell later ones what they have seen.
    shared_version: OnceBox<&'static AtomicU64>,
    /// The stamp that the local file had at that sample, which spares taking another.
    sampled_at: AtomicU64,
    is_random: AtomicBool,
}

impl File {
    /// It is opened, and checked, at its first use.
    pub(crate) fn expected(
        storage: &Arc<Storage>,
        location: Location,
        content: Content,
        (size, checksum): (u64, u32),
    ) -> Self {
        let (held, version, shared_version, sampled_at, is_random) = Default::default();
        let (id, storage) = (new_id(), storage.clone());
        Self {
            held,
            id,
            location,
            size,
            checksum,
            content,
            storage,
            version,
            shared_version,
            sampled_at,
            is_random,
        }
    }

    pub(crate) fn in_memory(storage: &Arc<Storage>, name: Location, bytes: Bytes) -> Self {
        let file = Self::expected(storage, name, Content::Data, (bytes.len() as u64, 0));
        let _ = file.held.set(Box::new(Held { bytes, map: None }));
        file
    }

    #[inline(always)]
    pub(crate) fn held(&self) -> Option<&Bytes> {
        self.held.get().map(|held| &held.bytes)
    }

    fn kept_version(&self) -> &AtomicU64 {
        self.shared_version.get().copied().unwrap_or(&self.version)
    }

    /// A file that has been checked keeps its version, and needs no such place.
    pub(crate) fn share_version(&self, place: &'static AtomicU64) {
        if self.version().is_none() {
            let _ = self.shared_version.set(Box::new(place));
        }
    }

    pub(crate) fn version(&self) -> Option<u64> {
        Some(self.kept_version().load(Ordering::Relaxed)).filter(|&version| version != 0)
    }

    pub(crate) fn set_version(&self, version: u64) {
        self.kept_version().store(version, Ordering::Relaxed);
    }

    pub(crate) fn expect_random_reads(&self) {
        self.is_random.store(true, Ordering::Relaxed);
        self.held.get().iter().flat_map(|held| &held.map).for_each(|map| map.expect_random_reads());
    }

    /// After a failure, so that the right file is found once it is restored.
    fn close(&self) {
        DISKS.get().open_files.remove(&self.id);
    }

    fn changed(&self, how: &str) -> Error {
        self.close();
        Error::changed(&self.location, how)
    }

    fn check_size(&self, size: u64) -> Result<()> {
        if size == self.size {
            return Ok(());
        }
        let how = format!("it has {size} bytes, where {} are expected", self.size);
        Err(self.changed(&how))
    }

    fn check_head(&self, head: &Answer) -> Result<()> {
        self.check_size(head.size)?;
        if crc32fast::hash(&head.bytes) != self.checksum {
            return Err(self.changed("it starts with other bytes"));
        }
        Ok(())
    }

    pub(super) fn map(&self, handle: &Handle) -> Result<()> {
        let is_random = self.is_random.load(Ordering::Relaxed);
        let map = match self.storage.access {
            Access::Ranges => None,
            Access::MapsWithinBudget if is_random && self.content == Content::Shard => None,
            Access::MapsWithinBudget if handle.is_on_a_mount() => None,
            Access::MapsWithinBudget => Map::within_budget(handle, self.content),
            Access::Maps => Some(Map::new(handle).map_err(|error| Error::Read {
                fault: Fault::Other(error.raw_os_error()),
                cause: format!("cannot map the file ({}): leave out mmap=True", error.kind()),
                location: self.location.clone(),
            })?),
        };
        if let Some(map) = map.map(Arc::new) {
            let bytes = Bytes::from_owner(SharedMap(map.clone()));
            let _ = self.held.set(Box::new(Held { bytes, map: Some(map) }));
            if is_random {
                self.expect_random_reads();
            }
        }
        Ok(())
    }

    /// For a local file that is not read by ranges.
    pub(super) fn check_sample(&self, handle: &Handle) -> Result<()> {
        let sample = handle.sample()?;
        if self.version().is_some_and(|version| version != sample) {
            return Err(self.changed(REPLACED));
        }
        self.set_version(sample);
        self.sampled_at.store(handle.stamp(), Ordering::Relaxed);
        Ok(())
    }

    /// Reads a local file on this thread, and maps it if it may.
    pub(crate) fn read_here(&self, range: Range<u64>) -> Result<Bytes> {
        let places = range.start as usize..range.end as usize;
        if let Some(bytes) = self.held() {
            return Ok(bytes.slice(places));
        }
        let pool = &DISKS.get().open_files;
        let handle = pool.get(&self.id).map_or_else(|| self.reopen(), Ok)?;
        // A document may be a whole file, and larger than memory. This map ends with its bytes.
        if range.end - range.start > LONGEST_READ
            && (range.end - range.start > LONGEST_COPY || !handle.is_on_a_mount())
            && let Ok(map) = Map::new(&handle)
        {
            self.check_size(map.as_ref().len() as u64)?;
            return Ok(Bytes::from_owner(map).slice(places));
        }
        handle.read(range).inspect_err(|_| self.close())
    }

    fn reopen(&self) -> Result<Arc<Handle>> {
        let (handle, disks) = (Handle::open(&self.location)?, DISKS.get());
        self.check_size(handle.status.len())?;
        if self.sampled_at.load(Ordering::Relaxed) != handle.stamp() {
            self.check_head(&handle.answer(&(0..HEAD))?)?;
            self.check_sample(&handle)?;
        }
        self.map(&handle)?;
        if self.held().is_some() {
            return Ok(Arc::new(handle));
        }
        let handle = disks.to_keep(handle);
        disks.open_files.insert(self.id, handle.clone());
        Ok(handle)
    }

    /// Bytes of a checked, open file that take no wait. Whatever is amiss is left to `read`.
    pub(super) fn read_at_hand(
        &self,
        disks: &Disks,
        range: &Range<u64>,
        counts: &Counts,
    ) -> Option<Bytes> {
        let answer = disks.open_files.get(&self.id)?.answer_at_hand(range)?;
        ((answer.size, Some(answer.version)) == (self.size, self.version())).then_some(())?;
        counts.add_request(false);
        counts.add_bytes(&answer.bytes);
        Some(answer.bytes)
    }

    /// Checks the file against its size and checksum, unless that has been done.
    pub(crate) async fn check_first_use(self: &Arc<Self>, counts: &Counts) -> Result<u64> {
        if self.version().is_none() {
            let check = async {
                let head = self.ask(0..HEAD, counts).await?;
                self.check_head(&head).map(|()| self.set_version(head.version))
            };
            shared(CHECKS.get(), self.id, check).await?;
        }
        Ok(self.kept_version().load(Ordering::Relaxed))
    }

    /// Reads beside other reads. Every answer must come from the file that passed the check.
    pub(crate) async fn read(
        self: &Arc<Self>,
        range: Range<u64>,
        counts: &Counts,
    ) -> Result<Bytes> {
        if range.end - range.start <= LONGEST_READ && !range.is_empty() {
            return self.read_piece(range, counts).await;
        }
        let mut bytes = room_for(&range)?;
        for start in range.clone().step_by(LONGEST_READ as usize) {
            let piece = start..range.end.min(start + LONGEST_READ);
            bytes.extend_from_slice(&self.read_piece(piece, counts).await?);
        }
        Ok(bytes.into())
    }

    async fn read_piece(self: &Arc<Self>, range: Range<u64>, counts: &Counts) -> Result<Bytes> {
        let (version, answer) = join(self.check_first_use(counts), self.ask(range, counts)).await;
        let (version, answer) = (version.inspect_err(|_| self.close())?, answer?);
        self.check_size(answer.size)?;
        if answer.version == version { Ok(answer.bytes) } else { Err(self.changed(REPLACED)) }
    }

    async fn ask(self: &Arc<Self>, range: Range<u64>, counts: &Counts) -> Result<Answer> {
        let settings = &self.storage.settings;
        if Url::is_one(&self.location) {
            let url = Url::parse(&self.location)?;
            return bucket::read(&url, settings, range, Patience::InRun, counts).await;
        }
        let mut retries = Retries::new(&self.location, settings.retry, Patience::InRun);
        loop {
            let attempt = self.ask_disk(range.clone(), retries.has_failed(), counts);
            match retries.watching("the disk or mount has not answered", attempt).await {
                Err(error) => tokio::time::sleep(retries.pause_after_disk(error)?).await,
                answer => return answer,
            }
        }
    }

    async fn ask_disk(
        self: &Arc<Self>,
        range: Range<u64>,
        is_retry: bool,
        counts: &Counts,
    ) -> Result<Answer> {
        let (disks, file) = (DISKS.get(), self.clone());
        let turn = disks.turns.acquire().await;
        counts.add_request(is_retry);
        let read = disks.threads.runtime()?.spawn_blocking(move || {
            let (_turn, pool) = (turn, &disks.open_files);
            let open = || Handle::open(&file.location).map(|handle| disks.to_keep(handle));
            // After a mount's outage, a handle may be stale for good.
            let answer = pool.get_or_insert_with(&file.id, open)?.answer(&range);
            answer.inspect_err(|_| file.close())
        });
        let answer = read.await.map_err(|error| Error::invalid(error.to_string()))??;
        counts.add_bytes(&answer.bytes);
        Ok(answer)
    }
}

impl Drop for File {
    fn drop(&mut self) {
        if self.version().is_some() && self.held().is_none() {
            self.close();
        }
    }
}
