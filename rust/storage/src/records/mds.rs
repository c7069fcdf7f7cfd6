//! A record of Mosaic's MDS: a u32 size for each column whose size varies, and then the values.

use std::ops::Range;

/// Where each value lies, unless they do not add up to the record. `sizes` has the fixed ones.
pub(super) fn values(record: &[u8], sizes: &[Option<u64>]) -> Option<Vec<Range<usize>>> {
    let mut end = 4 * sizes.iter().filter(|size| size.is_none()).count();
    let mut stated = record.get(..end)?.as_chunks().0.iter().map(|&size| u32::from_le_bytes(size));
    let values = sizes.iter().map(|size| {
        let start = end;
        end = end.checked_add(size.or_else(|| stated.next().map(u64::from))?.try_into().ok()?)?;
        Some(start..end)
    });
    values.collect::<Option<_>>().filter(|_| end == record.len())
}
