//! The bytes of token files and shards, from maps, mounts and buckets.
//!
//! The core says which bytes it needs, and this crate gets them. It has three layers:
//!
//! - `io` reads byte ranges, and knows no format. A [`Storage`] holds one dataset's settings, and
//!   opens its [`File`]s.
//! - `tokens` gives them a meaning. A [`Corpus`] joins the files to the core's, and [`Sequences`]
//!   fills rows from it: at once from local files, or through reads that may be started ahead.
//! - `records` finds the records of a tar with a [`Scan`], and reads them as [`Records`].

mod error;
mod io;
mod records;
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
pub use io::peeking::Peeking;
pub use io::storage::{Access, Storage};
pub use io::tickets::Ticket;
pub use io::waits::take_notice;
pub use records::reader::{Columns, Place, Records};
pub use records::scan::Scan;
pub use tokens::corpus::{Array, Chunk, Corpus, Ends};
pub use tokens::formats::Entry;
pub use tokens::selection::Table;
pub use tokens::sequences::{Sequences, source_of};
pub use tokens::view::View;
