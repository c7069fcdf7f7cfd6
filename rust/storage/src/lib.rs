//! The bytes of token files, from maps, mounts and buckets.
//!
//! The core says which bytes it needs, and this crate gets them. It has two layers:
//!
//! - `io` reads byte ranges, and knows no format. A [`Storage`] holds one dataset's settings, and
//!   opens its [`File`]s.
//! - `tokens` gives them a meaning. A [`Corpus`] joins the files to the core's, and [`Sequences`]
//!   fills rows from it: at once from local files, or through reads that may be started ahead.

mod error;
mod io;
#[cfg(test)]
mod testing;
mod tokens;

pub use bytes::Bytes;
pub use error::{Error, Fault, Result};
pub use io::budget::{BUDGET, DEFAULT_BUDGET};
pub use io::counts::Counts;
pub use io::file::File;
pub use io::maps::Content;
pub use io::opened::Opened;
pub use io::storage::{Access, Storage};
pub use io::waits::take_notice;
pub use tokens::corpus::{Array, Chunk, Corpus};
pub use tokens::formats::Entry;
pub use tokens::selection::Table;
pub use tokens::sequences::{Sequences, Ticket};
pub use tokens::view::View;
