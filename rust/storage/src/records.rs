//! Shards of records.
//!
//! To the core a shard is a part, and a record is a document whose tokens are a tar's blocks or an
//! MDS shard's bytes. So records have a corpus's splits and selections.

mod mds;
pub(crate) mod reader;
pub(crate) mod scan;
mod tar;
