//! Indexes in pages: the latest in memory, and all of them in the cache's folder, if there is one.
//!
//! The folder has a sparse file for each version of an index. Each page lies at its own place,
//! behind a checksum, so processes need no lock, and a hole or a damaged page is only a miss.

use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use positioned_io::{ReadAt, WriteAt};
use quick_cache::Weighter;
use quick_cache::sync::Cache;
use xxhash_rust::xxh3::{xxh3_64_with_seed, xxh3_128};

use super::answer::{UNKNOWN_VERSION, clipped};
use super::counts::Counts;
use super::file::File;
use super::maps::Content;
use super::process::PerProcess;
use super::shared::shared;
use crate::error::Result;

/// 4,096 offsets: a first guess at a document's place often misses by fewer than that.
pub(crate) const PAGE: u64 = 32 << 10;
/// For an index that is too large to keep, where a page may serve only one record.
pub(crate) const SMALL_PAGE: u64 = 1 << 10;
const MOST_IN_MEMORY: u64 = 256 << 20;
const CHECKSUM: usize = 8;

pub(crate) static PAGES: PerProcess<Pages> = PerProcess::new(Pages::new);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Page {
    pub number: u64,
    pub size: u64,
}

impl From<u64> for Page {
    fn from(number: u64) -> Self {
        Self { number, size: PAGE }
    }
}

/// With a file's number.
type Key = (u64, Page);

#[derive(Clone)]
struct ByBytes;

impl Weighter<Key, Result<Bytes>> for ByBytes {
    fn weight(&self, _: &Key, page: &Result<Bytes>) -> u64 {
        page.as_ref().map_or(0, Bytes::len) as u64 + 128
    }
}

pub(crate) struct Pages(Cache<Key, Result<Bytes>, ByBytes>);

impl Pages {
    fn new() -> Self {
        Self(Cache::with_weighter((MOST_IN_MEMORY / PAGE) as usize, MOST_IN_MEMORY, ByBytes))
    }

    /// For a file of at most one page.
    pub fn keep_whole(&self, file: &File, bytes: Bytes) {
        self.0.insert((file.id, 0.into()), Ok(bytes));
    }

    pub fn in_memory(&self, file: &File, page: Page) -> Option<Bytes> {
        self.0.get(&(file.id, page))?.ok()
    }

    /// A page that needs no request.
    pub fn at_hand(&self, file: &File, page: Page) -> Option<Bytes> {
        self.in_memory(file, page).or_else(|| {
            let bytes = Slot::of(file, page)?.load()?;
            self.0.insert((file.id, page), Ok(bytes.clone()));
            Some(bytes)
        })
    }

    pub async fn fetch(&self, file: &Arc<File>, page: Page, counts: &Counts) -> Result<Bytes> {
        let read = async {
            if file.storage.cache.is_some() {
                // A slot's name depends on the file's version.
                file.check_first_use(counts).await?;
            }
            let slot = Slot::of(file, page);
            if let Some(bytes) = slot.as_ref().and_then(Slot::load) {
                return Ok(bytes);
            }
            let bytes = file.read(range_of(file, page), counts).await?;
            // A cache that is full or gone costs only time.
            let _ = slot.map(|slot| slot.store(&bytes));
            Ok(bytes)
        };
        shared(&self.0, (file.id, page), read).await
    }
}

fn range_of(file: &File, Page { number, size }: Page) -> Range<u64> {
    clipped(&(number * size..(number + 1) * size), file.size)
}

/// A page's place in the cache's folder.
struct Slot {
    path: PathBuf,
    offset: u64,
    len: usize,
    seed: u64,
}

impl Slot {
    fn of(file: &File, page: Page) -> Option<Self> {
        let is_kept = file.content == Content::Index && page.size == PAGE;
        let folder = file.storage.cache.as_ref().filter(|_| is_kept)?;
        let version = file.version().filter(|&version| version != UNKNOWN_VERSION)?;
        let facts = [file.size, file.checksum.into(), version].map(u64::to_le_bytes);
        let name = file.location.as_os_str().as_encoded_bytes();
        let (key, range) = (xxh3_128(&[facts.as_flattened(), name].concat()), range_of(file, page));
        Some(Self {
            // Caches that exist have this suffix.
            path: folder.join(format!("{key:032x}.blocks")),
            offset: page.number * (PAGE + CHECKSUM as u64),
            len: (range.end - range.start) as usize,
            seed: key as u64 ^ page.number,
        })
    }

    fn checksum(&self, bytes: &[u8]) -> [u8; CHECKSUM] {
        xxh3_64_with_seed(bytes, self.seed).to_le_bytes()
    }

    fn load(&self) -> Option<Bytes> {
        let mut stored = vec![0; CHECKSUM + self.len];
        // Opening a pipe only to read it would wait for ever.
        let file = self.path.is_file().then(|| fs::File::open(&self.path))?.ok()?;
        file.read_exact_at(self.offset, &mut stored).ok()?;
        let (checksum, bytes) = stored.split_at(CHECKSUM);
        (checksum == self.checksum(bytes)).then(|| Bytes::from(stored).slice(CHECKSUM..))
    }

    fn store(&self, bytes: &[u8]) -> std::io::Result<()> {
        self.path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut options = fs::File::options();
        let mut file =
            options.read(true).write(true).create(true).truncate(false).open(&self.path)?;
        file.write_all_at(self.offset, &[&self.checksum(bytes), bytes].concat())
    }
}
