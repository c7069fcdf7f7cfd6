//! Reads that take no wait, through one buffer that stays in the CPU's cache.

use std::ops::Range;

use super::disk::{DISKS, Disks};
use super::file::File;

const LONGEST: u64 = 512 << 10;

pub struct Peeking {
    disks: &'static Disks,
    buffer: Vec<u8>,
}

impl Default for Peeking {
    fn default() -> Self {
        Self { disks: DISKS.get(), buffer: Vec::new() }
    }
}

impl Peeking {
    /// None unless the file is open, the range is short, and the system has it in memory.
    pub(crate) fn at(&mut self, file: &File, range: Range<u64>) -> Option<&[u8]> {
        let len = Some(range.end - range.start).filter(|&len| len <= LONGEST)? as usize;
        self.buffer.resize(self.buffer.len().max(len), 0);
        let out = &mut self.buffer[..len];
        self.disks.open_files.get(&file.id)?.fill_at_hand(range.start, out).then_some(out)
    }
}
