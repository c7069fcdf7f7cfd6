//! Where the documents of a batch start, as variable-length attention kernels take it.

use crate::Result;
use crate::error::check_range;

/// The documents in rows of positions that are laid end to end.
#[derive(Debug, PartialEq)]
pub struct Boundaries {
    /// Where each document starts, and then where the last one ends.
    pub offsets: Vec<i32>,
    pub longest: i32,
}

impl Boundaries {
    /// A document starts with each row, and wherever a position is 0.
    pub fn new(positions: &[i64], row_len: usize) -> Result<Self> {
        check_range("seq_len", row_len as u64, 1, i32::MAX as u64)?;
        check_range("a varlen batch's tokens", positions.len() as u64, 0, i32::MAX as u64)?;
        let mut offsets = Vec::new();
        for (first, row) in (0..).step_by(row_len).zip(positions.chunks(row_len)) {
            let starts = row.iter().enumerate().filter(|&(at, &position)| at == 0 || position == 0);
            offsets.extend(starts.map(|(at, _)| (first + at) as i32));
        }
        offsets.push(positions.len() as i32);
        let longest = offsets.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0);
        Ok(Self { offsets, longest })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn documents_start_with_rows_and_at_zeros() {
        let found = Boundaries::new(&[0, 1, 0, 0, 5, 6, 7, 0], 4).unwrap();
        assert_eq!(found, Boundaries { offsets: vec![0, 2, 3, 4, 7, 8], longest: 3 });
        assert_eq!(Boundaries::new(&[], 4).unwrap(), Boundaries { offsets: vec![0], longest: 0 });
        assert!(Boundaries::new(&[0], 0).is_err());
    }
}
