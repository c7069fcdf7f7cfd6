//! The core's supply for one piece of work.
//!
//! Local files are read on the spot. By ranges, the work notes what it misses, all of that is
//! fetched at once, and the work runs again. So the core's searches need not know that they wait.

use std::cell::RefCell;
use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use rustc_hash::FxHashMap;
use shardeck_core as core;
use shardeck_core::Poll;
use shardeck_core::corpus::{FileId, Missing, Supply};

use crate::error::{Error, Result};
use crate::io::answer::clipped;
use crate::io::counts::Counts;
use crate::io::file::File;
use crate::io::pages::{PAGE, PAGES, Page, Pages};
use crate::io::storage::Access;

/// Work keeps the lines that it has used, so that it ends even if the cache drops their pages.
pub(super) const LINE: u64 = 512;
const PAGES_AT_ONCE: usize = 256;

#[derive(Default)]
struct State {
    lines: FxHashMap<(FileId, u64), Bytes>,
    /// The lines that were missed, by their file and page.
    wanted: BTreeMap<(FileId, u64), BTreeSet<u64>>,
    /// The local line that could not be read, and why.
    failure: Option<((FileId, u64), Error)>,
    /// Those that a glance has used.
    pages: FxHashMap<(FileId, u64), Bytes>,
}

pub struct View<'a> {
    files: &'a [Arc<File>],
    state: RefCell<State>,
    /// With these, it is only a glance.
    in_memory: Option<&'static Pages>,
    page_size: u64,
}

impl<'a> View<'a> {
    pub(crate) fn new(files: &'a [Arc<File>]) -> Self {
        Self::with_pages_of(files, PAGE)
    }

    pub(crate) fn with_pages_of(files: &'a [Arc<File>], page_size: u64) -> Self {
        Self { files, state: RefCell::default(), in_memory: None, page_size }
    }

    /// It sees only the pages in memory, and spares the copying that a later round would need.
    pub(crate) fn glancing(files: &'a [Arc<File>]) -> Self {
        Self { in_memory: Some(PAGES.get()), ..Self::new(files) }
    }

    /// None if the work needs more than the glance sees.
    pub(crate) fn glance<T>(
        &mut self,
        work: impl FnOnce(&Self) -> core::Result<T>,
    ) -> Result<Option<T>> {
        self.state.get_mut().pages.clear();
        match work(self) {
            Err(core::Error::Missing) => Ok(None),
            outcome => Ok(Some(outcome?)),
        }
    }

    /// For files that are not read by ranges. After an outage, the work keeps what it had read.
    #[inline(always)]
    pub(crate) fn run<T>(
        mut self,
        poll: Poll,
        mut work: impl FnMut(&Self) -> core::Result<T>,
    ) -> Result<T> {
        loop {
            match work(&self) {
                Ok(value) => return Ok(value),
                Err(error) => self.state.get_mut().read_again(self.files, error, poll)?,
            }
        }
    }

    pub(crate) async fn settle<T>(
        mut self,
        counts: &Counts,
        mut work: impl FnMut(&Self) -> core::Result<T>,
    ) -> Result<T> {
        loop {
            match work(&self) {
                Err(core::Error::Missing) => {}
                outcome => return Ok(outcome?),
            }
            let (files, size, state) = (self.files, self.page_size, self.state.get_mut());
            let fetch = |((file, number), lines): ((FileId, u64), BTreeSet<u64>)| async move {
                let bytes =
                    PAGES.get().fetch(&files[file as usize], Page { number, size }, counts).await?;
                let copies =
                    lines.into_iter().map(move |line| ((file, line), line_of(&bytes, size, line)));
                Ok::<_, Error>(copies)
            };
            let wanted = std::mem::take(&mut state.wanted);
            let mut fetched = stream::iter(wanted).map(fetch).buffer_unordered(PAGES_AT_ONCE);
            while let Some(lines) = fetched.try_next().await? {
                state.lines.extend(lines);
            }
        }
    }
}

/// A copy, which does not keep the page alive.
fn line_of(page: &[u8], page_size: u64, line: u64) -> Bytes {
    let rest = &page[(line * LINE % page_size) as usize..];
    Bytes::copy_from_slice(&rest[..rest.len().min(LINE as usize)])
}

fn range_of(file: &File, line: u64) -> Range<u64> {
    clipped(&(line * LINE..(line + 1) * LINE), file.size)
}

impl State {
    /// Reads the line that made the work fail, if one did.
    #[cold]
    fn read_again(&mut self, files: &[Arc<File>], of_work: core::Error, poll: Poll) -> Result<()> {
        let ((id, line), first) = self.failure.take().ok_or(of_work)?;
        let (file, mut first) = (&files[id as usize], Some(Err(first)));
        let read = || first.take().unwrap_or_else(|| file.read_here(range_of(file, line)));
        self.lines.insert((id, line), file.storage.retrying(poll, read)?);
        Ok(())
    }

    fn page(&mut self, id: FileId, file: &File, page: u64, pages: &Pages) -> Option<&Bytes> {
        Some(match self.pages.entry((id, page)) {
            Entry::Occupied(found) => found.into_mut(),
            Entry::Vacant(vacant) => vacant.insert(pages.in_memory(file, page.into())?),
        })
    }

    fn line(&mut self, id: FileId, file: &File, size: u64, line: u64) -> Option<&Bytes> {
        let vacant = match self.lines.entry((id, line)) {
            Entry::Occupied(found) => return Some(found.into_mut()),
            Entry::Vacant(vacant) => vacant,
        };
        if file.storage.access == Access::Ranges {
            let page = line * LINE / size;
            if !self.wanted.contains_key(&(id, page))
                && let Some(bytes) = PAGES.get().at_hand(file, Page { number: page, size })
            {
                return Some(vacant.insert(line_of(&bytes, size, line)));
            }
            self.wanted.entry((id, page)).or_default().insert(line);
        } else if self.failure.is_none() {
            match file.read_here(range_of(file, line)) {
                Ok(bytes) => return Some(vacant.insert(bytes)),
                Err(error) => self.failure = Some(((id, line), error)),
            }
        }
        None
    }
}

impl Supply for View<'_> {
    #[inline(always)]
    fn held(&self, file: FileId) -> Option<&[u8]> {
        self.files[file as usize].held().map(|bytes| &**bytes)
    }

    fn copy(
        &self,
        id: FileId,
        mut at: u64,
        mut out: &mut [u8],
    ) -> std::result::Result<(), Missing> {
        let (mut state, file) = (self.state.borrow_mut(), &self.files[id as usize]);
        while !out.is_empty() {
            let (bytes, skipped) = match self.in_memory {
                Some(pages) => (state.page(id, file, at / PAGE, pages), at % PAGE),
                None => (state.line(id, file, self.page_size, at / LINE), at % LINE),
            };
            let bytes = &bytes.ok_or(Missing)?[skipped as usize..];
            // A file's last page or line is short, and no array runs past it.
            let len = out.len().min(bytes.len().max(1));
            out[..len].copy_from_slice(&bytes[..len]);
            (at, out) = (at + len as u64, &mut out[len..]);
        }
        Ok(())
    }
}
