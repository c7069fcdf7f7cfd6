//! Byte ranges from maps, disks and buckets, with retries and caches. Nothing here knows a format.

pub(crate) mod answer;
pub(crate) mod bucket;
pub(crate) mod budget;
pub(crate) mod counts;
mod descriptors;
mod disk;
pub(crate) mod file;
pub(crate) mod job;
pub(crate) mod maps;
pub(crate) mod opened;
pub(crate) mod pages;
pub(crate) mod peeking;
pub(crate) mod process;
pub(crate) mod ranges;
mod retries;
mod shared;
pub(crate) mod storage;
#[cfg(test)]
mod tests;
pub(crate) mod threads;
pub(crate) mod tickets;
pub(crate) mod waits;
