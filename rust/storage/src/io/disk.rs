//! Local files: positioned reads, and a bounded pool of open files.

use std::fs;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use positioned_io::ReadAt;
use quick_cache::sync::{Cache, DefaultLifecycle};
use quick_cache::{DefaultHashBuilder, OptionsBuilder, UnitWeighter};
use tokio::sync::Semaphore;

use super::answer::{Answer, clipped, room_for, version_from};
use super::descriptors::{DESCRIPTORS, Descriptors};
use super::process::PerProcess;
use super::threads::{DISK_READS_AT_ONCE, THREADS, Threads};
use crate::error::{Error, Location, Result};

#[cfg(target_os = "linux")]
const MOUNTS: [u32; 11] = [
    0x0000_6969, // NFS
    0x6573_5546, // FUSE
    0x0BD0_0BD0, // Lustre
    0x4750_4653, // GPFS
    0x1803_1977, // Weka
    0x1983_0326, // BeeGFS
    0x00C3_6400, // Ceph
    0xAAD7_AAEA, // PanFS
    0xFF53_4D42, // CIFS
    0xFE53_4D42, // SMB2
    0x0102_1997, // 9P
];

pub(super) static DISKS: PerProcess<Disks> = PerProcess::new(Disks::new);

pub(super) struct Disks {
    /// By the number of their `File`.
    pub open_files: Cache<u64, Arc<Handle>>,
    pub turns: Semaphore,
    pub threads: &'static Threads,
    descriptors: &'static Descriptors,
}

impl Disks {
    fn new() -> Self {
        let descriptors = DESCRIPTORS.get();
        let most = descriptors.files();
        // In several shards, one would be full before the others are.
        let mut options = OptionsBuilder::new();
        options.shards(1).estimated_items_capacity(most).weight_capacity(most as u64);
        let options = options.build().expect("both capacities are set");
        let (hasher, lifecycle) = (DefaultHashBuilder::default(), DefaultLifecycle::default());
        let open_files = Cache::with_options(options, UnitWeighter, hasher, lifecycle);
        let turns = Semaphore::new(DISK_READS_AT_ONCE.min(most.div_ceil(4)));
        Self { open_files, turns, threads: THREADS.get(), descriptors }
    }

    /// Makes room for the connections to one more host.
    pub fn add_host(&self) {
        self.descriptors.add_host();
        self.open_files.set_capacity(self.descriptors.files() as u64);
    }

    /// Makes a handle ready to join `open_files`.
    pub fn to_keep(&self, handle: Handle) -> Arc<Handle> {
        let file = self.descriptors.placed(handle.file, self.open_files.len());
        Arc::new(Handle { file, ..handle })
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

    /// Whether a server or a program stands behind it. A read of its map may then fail, and the
    /// system answers that by killing the process.
    #[cfg(target_os = "linux")]
    pub fn is_on_a_mount(&self) -> bool {
        // Asking may take a request.
        static BY_DEVICE: PerProcess<Cache<u64, bool>> = PerProcess::new(|| Cache::new(64));
        let ask = || rustix::fs::fstatfs(&self.file).map(|of| MOUNTS.contains(&(of.f_type as u32)));
        let device = std::os::unix::fs::MetadataExt::dev(&self.status);
        BY_DEVICE.get().get_or_insert_with(&device, ask).unwrap_or(true)
    }

    #[cfg(not(target_os = "linux"))]
    pub fn is_on_a_mount(&self) -> bool {
        false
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

    /// Fills `out` if the system has those bytes in memory. It never waits for a disk or a server.
    #[cfg(target_os = "linux")]
    pub fn fill_at_hand(&self, start: u64, out: &mut [u8]) -> bool {
        use rustix::io::{ReadWriteFlags, preadv2};
        let (len, out) = (out.len(), &mut [std::io::IoSliceMut::new(out)]);
        preadv2(&self.file, out, start, ReadWriteFlags::NOWAIT) == Ok(len)
    }

    #[cfg(not(target_os = "linux"))]
    pub fn fill_at_hand(&self, _: u64, _: &mut [u8]) -> bool {
        false
    }

    /// All of a range, likewise.
    #[cfg(target_os = "linux")]
    pub fn answer_at_hand(&self, range: &Range<u64>) -> Option<Answer> {
        use rustix::fs::{AtFlags, StatxFlags, statx};
        let mut bytes = room_for(range).ok()?;
        bytes.resize((range.end - range.start) as usize, 0);
        self.fill_at_hand(range.start, &mut bytes).then_some(())?;
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let now = statx(&self.file, c"", flags, StatxFlags::SIZE | StatxFlags::MTIME).ok()?;
        let modified = Duration::new(now.stx_mtime.tv_sec.try_into().ok()?, now.stx_mtime.tv_nsec);
        Some(Answer { bytes: bytes.into(), size: now.stx_size, version: version_at(modified) })
    }

    #[cfg(not(target_os = "linux"))]
    pub fn answer_at_hand(&self, _: &Range<u64>) -> Option<Answer> {
        None
    }
}

/// Not the inode, whose number some mounts make up anew.
fn version_of(status: &fs::Metadata) -> u64 {
    let age = status.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    version_at(age.unwrap_or_default())
}

fn version_at(modified: Duration) -> u64 {
    version_from(&modified.as_nanos().to_le_bytes())
}
