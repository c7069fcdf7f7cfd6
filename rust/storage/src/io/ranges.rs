//! A batch's ranges. Those that touch or overlap in a file are one read.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use shardeck_core::corpus::ByteRange;

use super::counts::Counts;
use super::disk::DISKS;
use super::file::{File, LONGEST_READ};
use crate::error::{Error, Result};

const READS_AT_ONCE: usize = 256;
/// A read's own memory: while it is under way, and until its bytes are dropped.
const WHILE_UNDER_WAY: u64 = 4096;
const WHILE_HELD: u64 = 256;

/// About the most memory that so many ranges take, with so many bytes in all.
pub(crate) fn memory_for(ranges: u64, bytes: u64) -> u64 {
    let own = ranges.min(READS_AT_ONCE as u64) * WHILE_UNDER_WAY;
    bytes.saturating_add(ranges.saturating_mul(WHILE_HELD)).saturating_add(own)
}

/// The reads, and the number of the one that holds each range.
fn merged(wanted: &[ByteRange]) -> (Vec<ByteRange>, Vec<usize>) {
    let mut in_order: Vec<_> = (0..wanted.len()).collect();
    in_order.sort_unstable_by_key(|&at| (wanted[at].file, wanted[at].bytes.start));
    let (mut reads, mut holders) = (Vec::<ByteRange>::new(), vec![0; wanted.len()]);
    for at in in_order {
        let ByteRange { file, bytes } = &wanted[at];
        match reads.last_mut().filter(|read| read.file == *file && bytes.start <= read.bytes.end) {
            Some(read) if bytes.end - read.bytes.start <= LONGEST_READ => {
                read.bytes.end = read.bytes.end.max(bytes.end);
            }
            _ => reads.push(wanted[at].clone()),
        }
        holders[at] = reads.len() - 1;
    }
    (reads, holders)
}

/// The bytes of each range.
pub(crate) async fn read_all(
    files: &[Arc<File>],
    wanted: &[ByteRange],
    counts: &Counts,
) -> Result<Vec<Bytes>> {
    let ((reads, holders), disks) = (merged(wanted), DISKS.get());
    let (mut read, mut far) = (Vec::with_capacity(reads.len()), Vec::new());
    for (at, ByteRange { file, bytes }) in reads.iter().enumerate() {
        let at_hand = files[*file as usize].read_at_hand(disks, bytes, counts);
        far.extend(at_hand.is_none().then_some(at));
        read.push(at_hand.unwrap_or_default());
    }
    let fetch = |at: usize| {
        let ByteRange { file, bytes } = reads[at].clone();
        async move { Ok::<_, Error>((at, files[file as usize].read(bytes, counts).await?)) }
    };
    let mut fetched = stream::iter(far).map(fetch).buffer_unordered(READS_AT_ONCE);
    while let Some((at, bytes)) = fetched.try_next().await? {
        read[at] = bytes;
    }
    let part = |(ByteRange { bytes, .. }, holder): (&ByteRange, usize)| {
        let first = reads[holder].bytes.start;
        read[holder].slice((bytes.start - first) as usize..(bytes.end - first) as usize)
    };
    Ok(wanted.iter().zip(holders).map(part).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ranges_that_touch_in_one_file_are_merged_and_not_without_end() {
        let range = |(file, bytes)| ByteRange { file, bytes };
        let long = 31..LONGEST_READ + 31;
        let wanted =
            [(0, 10..20), (1, 20..30), (0, 0..10), (0, 5..8), (0, 21..31), (0, long.clone())];
        let reads = [(0, 0..20), (0, 21..31), (0, long), (1, 20..30)];
        assert_eq!(merged(&wanted.map(range)), (reads.map(range).into(), vec![0, 3, 0, 0, 1, 2]));
    }
}
