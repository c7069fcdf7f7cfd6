//! The core's corpus, joined to its files.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use bytes::Bytes;
use shardeck_core::Poll;
use shardeck_core::corpus::{self as core, ByteRange, FileId, IntegerType, Integers, Part};

use super::formats::Entry;
use super::view::View;
use crate::error::{Error, Result};
use crate::io::bucket::url::Url;
use crate::io::counts::Counts;
use crate::io::file::File;
use crate::io::maps::Content;
use crate::io::storage::{Access, Storage};
use crate::io::threads::THREADS;

/// An array in memory.
pub type Array = (Bytes, IntegerType);

/// Documents in memory.
pub struct Chunk {
    pub name: String,
    pub tokens: Array,
    /// Where each document ends, counted from `origin`.
    pub ends: Array,
    pub origin: i64,
    pub loss: Option<Array>,
}

/// A table of where documents end, which several files may share.
pub struct Ends {
    pub path: PathBuf,
    /// Its size and checksum.
    pub facts: (u64, u32),
    pub in_memory: Option<Bytes>,
}

/// Clones and slices share their files.
#[derive(Clone)]
pub struct Corpus {
    pub core: core::Corpus,
    pub(crate) files: Arc<[Arc<File>]>,
    pub(crate) storage: Arc<Storage>,
}

impl Corpus {
    /// It reads nothing. A file that is not among those `opened` is checked at its first use.
    pub fn new<'a>(
        storage: &Arc<Storage>,
        entries: impl Iterator<Item = Entry<'a>>,
        tables: impl Iterator<Item = Ends>,
        opened: &[Arc<File>],
    ) -> Result<Self> {
        let opened: HashMap<&OsStr, _> =
            opened.iter().map(|f| (f.location.as_os_str(), f)).collect();
        let table = |Ends { path, facts, in_memory }| match in_memory {
            Some(bytes) => File::in_memory(storage, path.into(), bytes),
            None => File::expected(storage, path.into(), Content::Index, facts),
        };
        let mut files: Vec<_> = tables.map(table).map(Arc::new).collect();
        let table_sizes: Vec<_> = files.iter().map(|file| file.size).collect();
        let mut add = |path: &Path, content, facts| {
            let expected = || Arc::new(File::expected(storage, path.into(), content, facts));
            let known = opened.get(path.as_os_str()).filter(|f| (f.size, f.checksum) == facts);
            files.push(known.map_or_else(expected, |&file| file.clone()));
            (files.len() - 1) as FileId
        };
        let (mut parts, mut indexed) = (Vec::new(), true);
        for entry in entries {
            parts.push(entry.part(&table_sizes, &mut add)?);
            indexed &= entry.documents.is_some();
        }
        let (core, storage) = (core::Corpus::new(parts, indexed)?, storage.clone());
        Ok(Self { core, files: files.into(), storage })
    }

    pub(crate) fn by_ranges(&self) -> bool {
        self.storage.access == Access::Ranges
    }

    pub fn in_memory(chunks: Vec<Chunk>) -> Result<Self> {
        let storage = Storage::new(Access::Maps, Default::default(), None, Vec::new())?;
        let mut files = Vec::new();
        let mut add = |name: &str, (bytes, kind): Array| {
            let (file, len) = (files.len() as FileId, bytes.len() as u64 / kind.width());
            files.push(Arc::new(File::in_memory(&storage, Path::new(name).into(), bytes)));
            Integers { file, offset: 0, len, kind }
        };
        let parts = chunks.into_iter().map(|Chunk { name, tokens, ends, origin, loss }| {
            let (tokens, ends) = (add(&name, tokens), add(&name, ends));
            let loss = loss.map(|loss| add(&name, loss));
            let mut part = Part::even(name, tokens, ends.len);
            (part.ends, part.origin, part.loss) = (Some(ends), origin, loss);
            part
        });
        let core = core::Corpus::new(parts.collect(), true)?;
        Ok(Self { core, files: files.into(), storage })
    }

    /// Which version of each file has been seen, or 0 if none has.
    pub fn versions(&self) -> Vec<u64> {
        self.files.iter().map(|file| file.version().unwrap_or(0)).collect()
    }

    /// Takes another process's `versions`. Another machine's local files may be copies, of other times.
    pub fn expect_versions(&self, versions: &[u64], is_same_machine: bool) {
        for (file, &version) in self.files.iter().zip(versions) {
            if is_same_machine || !self.by_ranges() || Url::is_one(&file.location) {
                file.set_version(version);
            }
        }
    }

    /// Keeps the versions of files that are still unchecked where other processes see them.
    pub fn share_versions(&self, places: &'static [AtomicU64]) {
        self.files.iter().zip(places).for_each(|(file, place)| file.share_version(place));
    }

    /// The same files, for a slice of the core's corpus.
    pub fn holding(&self, core: core::Corpus) -> Self {
        Self { core, ..self.clone() }
    }

    /// Runs work of the core's that reads offsets, and waits for them if it must.
    pub fn settle<T>(
        &self,
        poll: Poll,
        work: impl FnMut(&View) -> shardeck_core::Result<T>,
    ) -> Result<T> {
        let view = View::new(&self.files);
        if !self.by_ranges() {
            return view.run(poll, work);
        }
        THREADS.get().wait(poll, view.settle(&Counts::default(), work))
    }

    /// The bytes of some of a part's tokens, or of their loss mask. A map is not copied.
    pub fn read(
        &self,
        part: usize,
        of_mask: bool,
        Range { start, end }: Range<u64>,
        poll: Poll,
    ) -> Result<Bytes> {
        let tokens =
            self.core.part(part).and_then(|p| if of_mask { p.loss } else { Some(p.tokens) });
        let Some(tokens) = tokens.filter(|tokens| start <= end && end <= tokens.len) else {
            return Err(Error::invalid(format!("part {part} has no tokens {start} to {end}")));
        };
        let ByteRange { file, bytes } = tokens.slice(start, end - start).range();
        let file = &self.files[file as usize];
        if !self.by_ranges() {
            return self.storage.retrying(poll, || file.read_here(bytes.clone()));
        }
        THREADS.get().wait(poll, file.read(bytes, &Counts::default()))
    }

    /// Indexes are left alone: they are small, and all of them is soon needed.
    pub fn expect_random_reads(&self) {
        let tokens = self.files.iter().filter(|file| file.content == Content::Data);
        tokens.for_each(|file| file.expect_random_reads());
    }
}
