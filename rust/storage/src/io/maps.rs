//! Mapped files, and the budget for them.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::Mmap;

use super::disk::Handle;

/// A page table takes 1/512 of what it maps, so these two keep all of them under 48 MiB.
const MOST_MAPPED_OF_INDEXES: u64 = 16 << 30;
pub(crate) const MOST_MAPPED_OF_DATA: u64 = 8 << 30;
/// Of each of the two kinds. Linux allows a process 65,530 in all.
const MOST_MAPS: u64 = 1 << 14;

/// Each kind has a budget of its own, and only an index is kept in the cache's folder.
#[derive(Clone, Copy, PartialEq)]
pub enum Content {
    Data,
    Index,
    /// Data that is not mapped if it is read at random: a map would fault for each page of a record.
    Shard,
}

/// It keeps no descriptor open.
pub(super) struct Map {
    map: Mmap,
    _charge: Option<Charge>,
}

impl AsRef<[u8]> for Map {
    fn as_ref(&self) -> &[u8] {
        &self.map
    }
}

impl Map {
    pub fn new(handle: &Handle) -> io::Result<Self> {
        // SAFETY: a file must not change while it is mapped, which the docs ask of the user.
        // Whatever is read from it is checked before it is used as an offset.
        Ok(Self { map: unsafe { Mmap::map(&handle.file) }?, _charge: None })
    }

    /// None if the budget is spent, or the file system refuses.
    pub fn within_budget(handle: &Handle, content: Content) -> Option<Self> {
        let charge = Charge::new(content, handle.status.len())?;
        Some(Self { _charge: Some(charge), ..Self::new(handle).ok()? })
    }

    /// Reading ahead of a shuffled document would fetch hundreds of kilobytes that nobody wants.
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
        static FOR_DATA: AtomicU64 = AtomicU64::new(MOST_MAPPED_OF_DATA);
        let (account, budget) = match content {
            Content::Index => (&FOR_INDEXES, MOST_MAPPED_OF_INDEXES),
            Content::Data | Content::Shard => (&FOR_DATA, MOST_MAPPED_OF_DATA),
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
