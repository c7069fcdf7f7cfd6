//! Every way in which this crate can fail.

use std::sync::Arc;

/// A refusal, worded for the person who supplied the value.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub enum Error {
    /// A number lies outside the range that its argument allows.
    #[error("{name} must be between {min} and {max}, got {value}")]
    OutOfRange { name: &'static str, value: u64, min: u64, max: u64 },
    /// A position, index, slot or step lies past the end.
    #[error("{name} {value} is out of range for {len} items")]
    OutOfBounds { name: &'static str, value: u64, len: u64 },
    /// Arguments are wrong in a way that one range cannot express.
    #[error("{0}")]
    Invalid(String),
    /// The allocator refused a table or a result.
    #[error("not enough memory for {0} items")]
    OutOfMemory(u64),
    /// The caller's [`Poll`] asked to stop.
    #[error("interrupted")]
    Interrupted,
    /// A position before a remix holds a source that the remix dropped.
    #[error(
        "the run before the remix read source {0}, which was dropped: to read that part, or to \
         remix token or grouped batches in mid-epoch, keep the source with a weight of 0"
    )]
    Dropped(String),
    /// The caller's [`crate::corpus::Supply`] did not have some bytes at hand.
    #[error("some bytes were not at hand")]
    Missing,
    /// The caller's own code failed to build a lap.
    #[error("{0:?}")]
    Caller(CallerError),
}

/// An error of the caller's, on its way back to the caller.
#[derive(Debug, Clone)]
pub struct CallerError(pub Arc<dyn std::error::Error + Send + Sync>);

impl PartialEq for CallerError {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

pub type Result<T> = std::result::Result<T, Error>;

/// Called now and then during long work, always on the calling thread. An error ends the work.
pub type Poll<'a> = &'a mut dyn FnMut() -> Result<()>;

/// The most samples in an order: indices must fit a signed 64-bit integer.
pub const MAX_LEN: u64 = i64::MAX as u64;

pub(crate) fn check_range(name: &'static str, value: u64, min: u64, max: u64) -> Result<()> {
    if (min..=max).contains(&value) {
        return Ok(());
    }
    Err(Error::OutOfRange { name, value, min, max })
}

pub(crate) fn check_bound(name: &'static str, value: u64, len: u64) -> Result<()> {
    if value < len { Ok(()) } else { Err(Error::OutOfBounds { name, value, len }) }
}

/// `Vec::with_capacity`, for sizes that a user chose: it fails instead of aborting.
pub(crate) fn reserve<T>(len: u64) -> Result<Vec<T>> {
    let mut items = Vec::new();
    match usize::try_from(len).map(|len| items.try_reserve_exact(len)) {
        Ok(Ok(())) => Ok(items),
        _ => Err(Error::OutOfMemory(len)),
    }
}
