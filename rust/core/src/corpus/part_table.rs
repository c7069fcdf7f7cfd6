//! Which part holds a document.

use super::Part;
use crate::Result;

/// Parts end to end.
pub(super) struct PartTable {
    pub parts: Vec<Part>,
    /// The documents and the tokens before each part, and then in all.
    pub before: Vec<(u64, u64)>,
    /// The part that holds document `i << bucket_bits`, so that many parts cost no long search.
    buckets: Vec<usize>,
    bucket_bits: u32,
}

impl PartTable {
    /// Checks whole indexes while they fit in `budget` entries.
    pub fn new(parts: Vec<Part>, mut budget: u64) -> Result<Self> {
        let mut before = vec![(0, 0)];
        let (mut documents, mut tokens) = (0, 0);
        for part in &parts {
            part.check_shape()?;
            if let Some(left) = budget.checked_sub(part.documents().max(part.pieces)) {
                budget = left;
                (0..part.documents()).try_for_each(|document| part.check(document))?;
            }
            (documents, tokens) = (documents + part.documents(), tokens + part.tokens.len());
            before.push((documents, tokens));
        }
        let bucket_bits = (documents / (parts.len() as u64).max(1)).max(1).ilog2();
        let buckets = (0..=(documents >> bucket_bits) + 1)
            .map(|bucket| before.partition_point(|&(first, _)| first <= bucket << bucket_bits) - 1)
            .collect();
        Ok(Self { parts, before, buckets, bucket_bits })
    }

    /// The part that holds a document, and the document's number there.
    #[inline(always)]
    pub fn find(&self, document: u64) -> (usize, u64) {
        if self.parts.len() == 1 {
            return (0, document);
        }
        let bucket = (document >> self.bucket_bits) as usize;
        let (first, last) = (self.buckets[bucket], self.buckets[bucket + 1]);
        let later = &self.before[first + 1..last + 1];
        let part = first + later.partition_point(|&(start, _)| start <= document);
        (part, document - self.before[part].0)
    }
}
