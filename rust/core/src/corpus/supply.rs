//! Where the core gets bytes from. It does no I/O: the caller supplies what it has at hand.

use std::ops::Range;

use crate::{Error, Result};

/// A file's number, which only the caller can turn into bytes.
pub type FileId = u32;

#[derive(Clone, Debug, PartialEq)]
pub struct ByteRange {
    pub file: FileId,
    pub bytes: Range<u64>,
}

/// The bytes are not at hand. The supply knows why: it may fetch them, and run the work again.
#[derive(Debug)]
pub struct Missing;

impl From<Missing> for Error {
    fn from(_: Missing) -> Self {
        Error::Missing
    }
}

pub trait Supply {
    /// All of a file, if it is in memory.
    fn held(&self, file: FileId) -> Option<&[u8]>;

    /// Fills `out` with a few bytes of a file that is not held.
    fn copy(&self, file: FileId, at: u64, out: &mut [u8]) -> std::result::Result<(), Missing>;
}

/// Takes every step even if some miss bytes, so that the supply can fetch all those at once.
#[inline(always)]
pub fn together<T>(
    items: impl IntoIterator<Item = T>,
    mut step: impl FnMut(T) -> Result<()>,
) -> Result<()> {
    let mut is_whole = true;
    for item in items {
        match step(item) {
            Ok(()) => {}
            Err(Error::Missing) => is_whole = false,
            Err(error) => return Err(error),
        }
    }
    if is_whole { Ok(()) } else { Err(Error::Missing) }
}
