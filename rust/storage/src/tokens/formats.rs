//! Where each format keeps its arrays, given the counts that opening found or a manifest holds.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use shardeck_core::corpus::{FileId, IntegerType, Integers, Part};

use crate::error::{Error, Result};
use crate::io::maps::Content;

/// A tar's "tokens" are blocks of so many bytes.
pub(crate) const TAR_BLOCK: u64 = 512;
const MEGATRON_HEADER: u64 = 34;
/// Far above any file, and low enough that no sum here overflows.
const MOST: u64 = 1 << 56;

/// `shardeck._formats.parts.Part`, which explains the fields.
pub struct Entry<'a> {
    pub path: &'a Path,
    pub format: &'a str,
    pub dtype: &'a str,
    pub tokens: u64,
    pub documents: Option<u64>,
    pub pieces: u64,
    pub file: (u64, u32),
    pub index: (u64, u32),
    pub loss_checksum: Option<u32>,
    pub loss_path: Option<&'a Path>,
    pub loss_header: u64,
    pub table: Option<usize>,
    pub table_offset: u64,
}

impl Entry<'_> {
    /// `add` numbers a file, given its size and checksum. The first files are tables of these sizes.
    pub(crate) fn part(
        &self,
        tables: &[u64],
        mut add: impl FnMut(&Path, Content, (u64, u32)) -> FileId,
    ) -> Result<Part> {
        let mut part = self.unmasked(tables, &mut add)?;
        self.check(self.loss_header < MOST)?;
        part.loss = self.loss_checksum.map(|checksum| {
            let path = self.loss_path.map_or_else(|| self.beside(".loss"), Path::to_owned);
            let file = add(&path, Content::Data, (self.loss_header + self.tokens, checksum));
            Integers { file, offset: self.loss_header, len: self.tokens, kind: IntegerType::U8 }
        });
        Ok(part)
    }

    fn unmasked(
        &self,
        tables: &[u64],
        mut add: impl FnMut(&Path, Content, (u64, u32)) -> FileId,
    ) -> Result<Part> {
        let (kind, pieces) = (IntegerType::named(self.dtype)?, self.pieces);
        let documents = self.documents.unwrap_or(1);
        self.check(
            [self.tokens, documents, pieces, self.file.0, self.index.0].iter().all(|&n| n < MOST),
        )?;
        // Whatever comes before the tokens is a header.
        self.check(self.tokens * kind.width() <= self.file.0)?;
        let offset = self.file.0 - self.tokens * kind.width();
        let is_shard = matches!(self.format, "tar" | "mds");
        let file = add(self.path, if is_shard { Content::Shard } else { Content::Data }, self.file);
        let tokens = Integers { file, offset, len: self.tokens, kind };
        let index_path = match self.format {
            "megatron" => self.megatron_index(),
            "datatrove" => self.beside(".index"),
            "llm.c" | "npy" | "flat" | "tar" | "mds" => {
                self.check(pieces == documents)?;
                return self.without_index_file(tables, tokens);
            }
            other => return Err(Error::invalid(format!("the format {other:?} is unknown"))),
        };
        let file = add(&index_path, Content::Index, self.index);
        let array = |offset, len, kind| Integers { file, offset, len, kind };
        let mut part = Part::even(index_path.display().to_string(), tokens, pieces);
        if self.format == "megatron" {
            let lengths = array(MEGATRON_HEADER, pieces, IntegerType::I32);
            let offsets = array(lengths.range().bytes.end, pieces, IntegerType::I64);
            let groups = array(offsets.range().bytes.end, documents + 1, IntegerType::I64);
            // Some scripts never end a document. Each piece is then one.
            let has_groups = groups.range().bytes.end <= self.index.0;
            self.check(groups.offset <= self.index.0 && (has_groups || documents == pieces))?;
            part.ends = Some(offsets.slice(1, pieces.saturating_sub(1)));
            part.shift = kind.width().ilog2();
            (part.lengths, part.groups) = (Some(lengths), has_groups.then_some(groups));
        } else {
            self.check(pieces == documents && pieces * 8 == self.index.0)?;
            part.ends = Some(array(0, pieces, IntegerType::I64));
        }
        Ok(part)
    }

    fn without_index_file(&self, tables: &[u64], tokens: Integers) -> Result<Part> {
        let (len, mut part) =
            (self.pieces, Part::even(self.path.display().to_string(), tokens, self.pieces));
        if self.format == "mds" {
            // After the count and the first record's offset, which is the header's size.
            let ends = Integers { file: tokens.file, offset: 8, len, kind: IntegerType::U32 };
            self.check(tokens.kind.width() == 1 && ends.range().bytes.end <= tokens.offset)?;
            (part.ends, part.origin) = (Some(ends), tokens.offset as i64);
        } else if let Some(table) = self.table {
            let kind = if self.format == "tar" { IntegerType::U32 } else { IntegerType::I64 };
            let ends = Integers { file: table as FileId, offset: self.table_offset, len, kind };
            let fits = |&size| self.table_offset < MOST && ends.range().bytes.end <= size;
            self.check(tables.get(table).is_some_and(fits))?;
            part.ends = Some(ends);
        }
        self.check(
            self.format != "tar" || (part.ends.is_some() && self.tokens <= self.file.0 / TAR_BLOCK),
        )?;
        Ok(part)
    }

    fn beside(&self, suffix: &str) -> PathBuf {
        let mut path = OsString::from(self.path);
        path.push(suffix);
        path.into()
    }

    fn megatron_index(&self) -> PathBuf {
        let is_bin = self.path.extension().is_some_and(|extension| extension == "bin");
        if is_bin { self.path.with_extension("idx") } else { self.beside(".idx") }
    }

    fn check(&self, fits: bool) -> Result<()> {
        let cause = || format!("the counts of {} do not fit its size", self.path.display());
        if fits { Ok(()) } else { Err(Error::invalid(cause())) }
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::testing::assert_fails;

    /// 100 tokens of two bytes, in four pieces.
    fn entry(path: &'static str, format: &'static str, header: u64, index: u64) -> Entry<'static> {
        Entry {
            path: Path::new(path),
            format,
            dtype: "uint16",
            tokens: 100,
            documents: Some(4),
            pieces: 4,
            file: (header + 200, 0),
            index: (index, 0),
            loss_checksum: None,
            loss_path: None,
            loss_header: 0,
            table: None,
            table_offset: 0,
        }
    }

    /// The part, and its files' names and sizes.
    fn laid_out(entry: Entry) -> Result<(Part, Vec<String>)> {
        let mut files = Vec::new();
        let part = entry.part(&[], |path, _, (size, _)| {
            files.push(format!("{} {size}", path.display()));
            (files.len() - 1) as FileId
        })?;
        Ok((part, files))
    }

    fn place(array: impl Into<Option<Integers>>) -> Option<(FileId, Range<u64>)> {
        array.into().map(|array| (array.file, array.range().bytes))
    }

    #[test]
    fn tokens_without_an_index_follow_their_header() {
        for (format, header) in [("flat", 0), ("npy", 128), ("llm.c", 1024)] {
            let (part, files) = laid_out(entry("a", format, header, 0)).unwrap();
            assert_eq!(
                (place(part.tokens), place(part.ends)),
                (Some((0, header..header + 200)), None)
            );
            assert_eq!((part.pieces, files.len()), (4, 1));
        }
    }

    #[test]
    fn datatrove_has_an_index_of_ends() {
        let (part, files) = laid_out(entry("a.ds", "datatrove", 0, 32)).unwrap();
        assert_eq!(files, ["a.ds 200", "a.ds.index 32"]);
        assert_eq!((place(part.ends), part.shift), (Some((1, 0..32)), 0));
    }

    #[test]
    fn megatron_has_lengths_offsets_in_bytes_and_groups() {
        let grouped = Entry { documents: Some(2), ..entry("a.bin", "megatron", 0, 106) };
        let (part, files) = laid_out(grouped).unwrap();
        assert_eq!(files, ["a.bin 200", "a.idx 106"]);
        let places = [part.lengths, part.ends, part.groups].map(place);
        assert_eq!((places, part.shift), ([34..50, 58..82, 82..106].map(|at| Some((1, at))), 1));

        let (part, files) = laid_out(entry("a.tokens", "megatron", 0, 90)).unwrap();
        assert_eq!((&*files[1], place(part.groups)), ("a.tokens.idx 90", None));
    }

    #[test]
    fn a_loss_mask_lies_beside_the_tokens_unless_it_is_named() {
        let masked = || Entry { loss_checksum: Some(0), ..entry("a", "flat", 0, 0) };
        let (part, files) = laid_out(masked()).unwrap();
        assert_eq!((&*files[1], place(part.loss)), ("a.loss 100", Some((1, 0..100))));
        let named = Entry { loss_path: Some(Path::new("mask")), loss_header: 8, ..masked() };
        let (part, files) = laid_out(named).unwrap();
        assert_eq!((&*files[1], place(part.loss)), ("mask 108", Some((1, 8..108))));
    }

    #[test]
    fn counts_that_do_not_fit_are_refused() {
        let flat = || entry("a", "flat", 0, 0);
        for entry in [
            Entry { tokens: 101, ..flat() },
            Entry { tokens: u64::MAX, ..flat() },
            Entry { pieces: 3, ..flat() },
            Entry { loss_header: u64::MAX, ..flat() },
            Entry { table: Some(0), ..flat() },
            entry("a", "tar", 0, 0),
            entry("a", "mds", 8, 0),
            entry("a", "datatrove", 0, 24),
            entry("a", "megatron", 0, 81),
            Entry { documents: Some(2), ..entry("a", "megatron", 0, 105) },
        ] {
            assert_fails(laid_out(entry), "the counts of a do not fit its size");
        }
        assert_fails(laid_out(entry("a", "zip", 0, 0)), "the format \"zip\" is unknown");
        assert_fails(laid_out(Entry { dtype: "float32", ..flat() }), "is not an integer type");
    }
}
