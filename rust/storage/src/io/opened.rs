//! A file while its format is being read.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use shardeck_core::Poll;

use super::answer::{Answer, clipped};
use super::bucket;
use super::bucket::url::Url;
use super::counts::Counts;
use super::disk::Handle;
use super::file::{File, HEAD, REPLACED};
use super::maps::Content;
use super::pages::PAGES;
use super::retries::Patience;
use super::storage::{Access, Storage};
use super::threads::THREADS;
use crate::error::{Error, Location, Result};

pub struct Opened {
    pub file: Arc<File>,
    /// The first bytes, which came with the opening.
    start: Bytes,
    handle: Option<Handle>,
}

impl Opened {
    /// It reads the head, or `ahead` bytes if that is more.
    pub fn new(
        storage: &Arc<Storage>,
        location: Location,
        content: Content,
        ahead: u64,
        poll: Poll,
    ) -> Result<Self> {
        let range = 0..ahead.max(HEAD);
        if Url::is_one(&location) {
            let (url, counts) = (storage.url(&location)?, Counts::default());
            let read = bucket::read(&url, &storage.settings, range, Patience::OnOpening, &counts);
            return Self::of(storage, &location, content, THREADS.get().wait(poll, read)?, None);
        }
        storage.retrying_briefly(poll, || {
            let handle = Handle::open(&location)?;
            Self::of(storage, &location, content, handle.answer(&range)?, Some(handle))
        })
    }

    fn of(
        storage: &Arc<Storage>,
        location: &Location,
        content: Content,
        Answer { bytes: start, size, version }: Answer,
        handle: Option<Handle>,
    ) -> Result<Self> {
        let facts = (size, crc32fast::hash(head_of(&start)));
        let file = File::expected(storage, location.clone(), content, facts);
        match &handle {
            Some(handle) if storage.access != Access::Ranges => file.check_sample(handle)?,
            _ => file.set_version(version),
        }
        handle.iter().try_for_each(|handle| file.map(handle))?;
        if storage.access == Access::Ranges && content == Content::Index && size <= HEAD {
            PAGES.get().keep_whole(&file, start.clone());
        }
        Ok(Self { file: Arc::new(file), start, handle })
    }

    pub fn head(&self) -> &[u8] {
        head_of(&self.start)
    }

    /// What the file has of a range. Not through a map, whose faults would read far ahead.
    pub fn read(&self, range: Range<u64>, poll: Poll) -> Result<Bytes> {
        let range = clipped(&range, self.file.size);
        if range.end <= self.start.len() as u64 {
            return Ok(self.start.slice(range.start as usize..range.end as usize));
        }
        let Some(first) = &self.handle else {
            return THREADS.get().wait(poll, self.file.read(range, &Counts::default()));
        };
        let mut unspoilt = Some(first);
        self.file.storage.retrying_briefly(poll, || match unspoilt.take() {
            Some(handle) => handle.read(range.clone()),
            None => match Handle::open(&self.file.location)? {
                handle if handle.stamp() == first.stamp() => handle.read(range.clone()),
                _ => Err(Error::changed(&self.file.location, REPLACED)),
            },
        })
    }

    /// Whether a read waits for a server.
    pub(crate) fn is_far(&self) -> bool {
        self.handle.as_ref().is_none_or(Handle::is_on_a_mount)
    }

    /// The device and the inode, where there are such.
    pub fn identity(&self) -> Option<(u64, u64)> {
        #[cfg(unix)]
        if let Some(Handle { status, .. }) = &self.handle {
            use std::os::unix::fs::MetadataExt;
            // Some file systems give every file the number 0.
            return (status.ino() != 0).then(|| (status.dev(), status.ino()));
        }
        None
    }
}

fn head_of(start: &[u8]) -> &[u8] {
    &start[..start.len().min(HEAD as usize)]
}
