//! A file while its format is being read.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use shardeck_core::Poll;

use super::answer::{Answer, clipped};
use super::bucket;
use super::bucket::retry::Patience;
use super::bucket::url::Url;
use super::counts::Counts;
use super::disk::Handle;
use super::file::{File, HEAD};
use super::maps::Content;
use super::pages::PAGES;
use super::storage::{Access, Storage};
use super::threads::THREADS;
use crate::error::{Location, Result};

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
        let (handle, Answer { bytes: start, size, version }) = if Url::is_one(&location) {
            let (url, counts) = (Url::parse(&location)?, Counts::default());
            let read = bucket::read(&url, &storage.settings, range, Patience::OnOpening, &counts);
            (None, THREADS.get().wait(poll, read)?)
        } else {
            let handle = Handle::open(&location)?;
            let answer = handle.answer(&range)?;
            (Some(handle), answer)
        };
        let file =
            File::expected(storage, location, content, (size, crc32fast::hash(head_of(&start))));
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
        match &self.handle {
            Some(handle) => handle.read(range),
            None => THREADS.get().wait(poll, self.file.read(range, &Counts::default())),
        }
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
