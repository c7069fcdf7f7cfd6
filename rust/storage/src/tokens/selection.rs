//! A corpus with a selection's table as one more file.

use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use shardeck_core::corpus::{FileId, IntegerType, Integers};

use super::corpus::Corpus;
use crate::error::Result;
use crate::io::file::File;
use crate::io::maps::Content;

/// Where a selection's rows are.
pub enum Table<'a> {
    InMemory(Bytes),
    /// A file with this size and checksum, whose rows follow a header of so many bytes.
    Saved {
        path: &'a Path,
        facts: (u64, u32),
        header: u64,
    },
}

impl Corpus {
    /// The selection with these rows, from a corpus that is not one. It reads nothing.
    pub fn with_selection(&self, table: Table, tokens: u64) -> Result<Self> {
        let (file, offset) = match table {
            Table::InMemory(bytes) => {
                (File::in_memory(&self.storage, Path::new("the selection").into(), bytes), 0)
            }
            Table::Saved { path, facts, header } => {
                (File::expected(&self.storage, path.into(), Content::Index, facts), header)
            }
        };
        let (len, kind) = (file.size.saturating_sub(offset) / 8, IntegerType::I64);
        let words = Integers { file: self.files.len() as FileId, offset, len, kind };
        let core = self.core.with_selection(&file.location.display().to_string(), words, tokens)?;
        let files = self.files.iter().cloned().chain([Arc::new(file)]).collect();
        Ok(Self { core, files, storage: self.storage.clone() })
    }
}
