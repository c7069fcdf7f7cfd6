//! The bytes of token files, from maps, mounts and buckets.
//!
//! The core says which bytes it needs, and this crate gets them. A [`Storage`] holds one corpus's
//! settings, and opens its [`File`]s. A [`Corpus`] joins those to the core's, and [`Sequences`]
//! fills rows from it: at once from local files, or through reads that may be started ahead.

mod blocks;
mod bucket;
mod corpus;
mod disk;
mod error;
mod file;
mod formats;
mod job;
mod opened;
mod process;
mod selection;
mod sequences;
mod storage;
mod view;

pub use bytes::Bytes;
pub use corpus::{Array, Chunk, Corpus};
pub use error::{Error, Fault, Result};
pub use file::{Content, File};
pub use formats::Entry;
pub use job::Ticket;
pub use opened::Opened;
pub use selection::Table;
pub use sequences::Sequences;
pub use storage::{Access, Counts, Storage};
pub use view::View;
