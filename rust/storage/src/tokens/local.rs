//! Rows from local files, read on the spot.
//!
//! Most of the time goes to waiting for memory. So several rows take each step together, and each
//! step starts the loads that the next one needs.

use std::sync::Arc;

use bytes::Bytes;
use shardeck_core::Poll;
use shardeck_core::corpus::{ByteRange, Choice, Row, Sequences, prefetch};

use super::view::View;
use crate::error::Result;
use crate::io::file::File;
use crate::io::job::Draw;

/// With more, the first row's bytes would have left the CPU's cache by its turn.
const TOKENS_TOGETHER: u64 = 1 << 15;
const ROWS_TOGETHER: u64 = 16;

enum Local<'a> {
    Mapped(&'a [u8]),
    Read(Bytes),
}

impl AsRef<[u8]> for Local<'_> {
    #[inline(always)]
    fn as_ref(&self) -> &[u8] {
        match self {
            Self::Mapped(bytes) => bytes,
            Self::Read(bytes) => bytes,
        }
    }
}

/// Writes a row for each draw.
pub(super) fn fill<'a>(
    sequences: &Sequences,
    files: &[Arc<File>],
    draws: &[Draw],
    mut rows: impl Iterator<Item = Row<'a>>,
    poll: Poll,
) -> Result<()> {
    let together = TOKENS_TOGETHER.div_ceil(sequences.seq_len()).min(ROWS_TOGETHER) as usize;
    let (mut choices, mut read) = (Vec::with_capacity(together), Vec::with_capacity(16));
    for draws in draws.chunks(together) {
        let view = View::new(files);
        draws.iter().for_each(|&(index, lap)| sequences.prefetch(&view, index, lap));
        choices.clear();
        for &(index, lap) in draws {
            poll()?;
            let choice = View::new(files).run(poll, |view| sequences.choose(view, index, lap))?;
            mapped(files, &choice).for_each(prefetch);
            choices.push(choice);
        }
        for (choice, row) in choices.iter().zip(rows.by_ref()) {
            poll()?;
            read.clear();
            for range in choice.ranges() {
                read.push(bytes_of(files, range, poll)?);
            }
            row.write(choice, &read, sequences.marks());
        }
    }
    Ok(())
}

#[inline(always)]
fn held<'a>(files: &'a [Arc<File>], ByteRange { file, bytes }: &ByteRange) -> Option<&'a [u8]> {
    Some(&files[*file as usize].held()?[bytes.start as usize..bytes.end as usize])
}

#[inline(always)]
fn mapped<'a>(files: &'a [Arc<File>], choice: &Choice) -> impl Iterator<Item = &'a [u8]> {
    choice.ranges().filter_map(|range| held(files, &range))
}

#[inline(always)]
fn bytes_of<'a>(files: &'a [Arc<File>], range: ByteRange, poll: Poll) -> Result<Local<'a>> {
    if let Some(bytes) = held(files, &range) {
        return Ok(Local::Mapped(bytes));
    }
    let file = &files[range.file as usize];
    file.storage.retrying(poll, || file.read_here(range.bytes.clone())).map(Local::Read)
}
