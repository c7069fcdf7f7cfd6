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
    /// None unless the range is short, and its file is mapped, or is open and in the system's memory.
    pub(crate) fn at<'a>(&'a mut self, file: &'a File, range: Range<u64>) -> Option<&'a [u8]> {
        let len = Some(range.end - range.start).filter(|&len| len <= LONGEST)? as usize;
        if let Some(bytes) = file.held() {
            return Some(&bytes[range.start as usize..][..len]);
        }
        self.buffer.resize(self.buffer.len().max(len), 0);
        let out = &mut self.buffer[..len];
        self.disks.open_files.get(&file.id)?.fill_at_hand(range.start, out).then_some(out)
    }
}
