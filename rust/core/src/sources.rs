//! Which of a mixture's sources holds an index.

use crate::Result;
use crate::error::check_bound;
use crate::order::range_at;

/// Sources laid end to end in one dataset.
pub struct SourceTable {
    /// Each source's first index, and then the dataset's size.
    starts: Vec<u64>,
}

impl SourceTable {
    /// A total that is too large saturates. The mixture itself refuses it, with the sizes.
    pub fn new(sizes: &[u64]) -> Self {
        let ends = sizes.iter().scan(0, |end: &mut u64, &size| {
            *end = end.saturating_add(size);
            Some(*end)
        });
        Self { starts: std::iter::once(0).chain(ends).collect() }
    }

    pub fn starts(&self) -> &[u64] {
        &self.starts
    }

    /// The number of an index's source, and the index's row there.
    pub fn locate(&self, index: u64) -> Result<(u64, u64)> {
        check_bound("index", index, self.starts[self.starts.len() - 1])?;
        let source = range_at(&self.starts, index);
        Ok((source as u64, index - self.starts[source]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn empty_sources_hold_no_index() {
        let table = SourceTable::new(&[0, 2, 0, 0, 1, 0]);
        let found: Vec<_> = (0..4).map(|index| table.locate(index).ok()).collect();
        assert_eq!(found, [Some((1, 0)), Some((1, 1)), Some((4, 0)), None]);
        assert!(SourceTable::new(&[]).locate(0).is_err());
    }
}
