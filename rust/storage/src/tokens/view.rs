//! The core's supply for one piece of work.
//!
//! Local files are read on the spot. By ranges, the work notes what it misses, all of that is
//! fetched at once, and the work runs again. So the core's searches need not know that they wait.

use std::cell::RefCell;
use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use rustc_hash::FxHashMap;
use shardeck_core as core;
use shardeck_core::corpus::{FileId, Missing, Supply};

use crate::error::{Error, Result};
use crate::io::answer::clipped;
use crate::io::counts::Counts;
use crate::io::file::File;
use crate::io::pages::{PAGE, PAGES};
use crate::io::storage::Access;

/// Work keeps the lines that it has used, so that it ends even if the cache drops their pages.
const LINE: u64 = 512;
const PAGES_AT_ONCE: usize = 256;

#[derive(Default)]
struct State {
    lines: FxHashMap<(FileId, u64), Bytes>,
    /// The lines that were missed, by their file and page.
    wanted: BTreeMap<(FileId, u64), BTreeSet<u64>>,
    failure: Option<Error>,
}

pub struct View<'a> {
    files: &'a [Arc<File>],
    state: RefCell<State>,
}

impl<'a> View<'a> {
    pub(crate) fn new(files: &'a [Arc<File>]) -> Self {
        Self { files, state: RefCell::default() }
    }

    /// For files that are not read by ranges.
    #[inline(always)]
    pub(crate) fn run<T>(&self, work: impl FnOnce(&Self) -> core::Result<T>) -> Result<T> {
        work(self).map_err(|error| self.state.take().failure.unwrap_or(error.into()))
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
            let (files, state) = (self.files, self.state.get_mut());
            let fetch = |((file, page), lines): ((FileId, u64), BTreeSet<u64>)| async move {
                let bytes = PAGES.get().fetch(&files[file as usize], page, counts).await?;
                let copies =
                    lines.into_iter().map(move |line| ((file, line), line_of(&bytes, line)));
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
fn line_of(page: &[u8], line: u64) -> Bytes {
    let rest = &page[(line * LINE % PAGE) as usize..];
    Bytes::copy_from_slice(&rest[..rest.len().min(LINE as usize)])
}

impl State {
    fn line(&mut self, id: FileId, file: &File, line: u64) -> Option<&Bytes> {
        let vacant = match self.lines.entry((id, line)) {
            Entry::Occupied(found) => return Some(found.into_mut()),
            Entry::Vacant(vacant) => vacant,
        };
        if file.storage.access == Access::Ranges {
            let page = line * LINE / PAGE;
            if !self.wanted.contains_key(&(id, page))
                && let Some(bytes) = PAGES.get().at_hand(file, page)
            {
                return Some(vacant.insert(line_of(&bytes, line)));
            }
            self.wanted.entry((id, page)).or_default().insert(line);
        } else if self.failure.is_none() {
            match file.read_here(clipped(&(line * LINE..(line + 1) * LINE), file.size)) {
                Ok(bytes) => return Some(vacant.insert(bytes)),
                Err(error) => self.failure = Some(error),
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
        let mut state = self.state.borrow_mut();
        while !out.is_empty() {
            let line = state.line(id, &self.files[id as usize], at / LINE).ok_or(Missing)?;
            let (skipped, len) = ((at % LINE) as usize, out.len().min((LINE - at % LINE) as usize));
            out[..len].copy_from_slice(&line[skipped..skipped + len]);
            (at, out) = (at + len as u64, &mut out[len..]);
        }
        Ok(())
    }
}
