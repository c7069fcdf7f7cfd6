//! One window of a block shuffle's tape: from its places to dataset indices.

use std::ops::Range;

use crate::Permutation;
use crate::order::range_at;

/// In place of an index, for a cell that more than one block shares.
const SHARED: u64 = u64::MAX;

pub(super) struct Window<'a> {
    /// Its stretch of the tape.
    pub span: Range<u64>,
    pub shuffle: Permutation,
    /// Where its blocks start on the tape. The first may start before the window does.
    pub tape_starts: &'a [u64],
    /// The dataset index of those blocks' first samples.
    pub first_indices: &'a [u64],
}

impl Window<'_> {
    /// Writes the index at each of `places`, which count from the window's start and are used up.
    #[inline(always)]
    pub fn read<'a>(&self, places: &mut [u64], out: impl Iterator<Item = &'a mut u64>) {
        self.shuffle.map(places);
        // A search for each sample's block would take most of the time. So the window is cut into
        // equal cells, as many as this run repays, and only a cell on a seam needs the search.
        let wanted = places.len().min(128 * self.tape_starts.len()) as u64;
        let cell_bits = ((self.span.end - self.span.start) / wanted.max(1)).max(1).ilog2() + 1;
        let cells = self.cells(cell_bits);
        for (&row, index) in places.iter().zip(out) {
            *index = match cells[(row >> cell_bits) as usize] {
                SHARED => self.search(row),
                first => first + (row & ((1 << cell_bits) - 1)),
            };
        }
    }

    /// The index of the first sample in each cell of `2**bits` rows.
    fn cells(&self, bits: u32) -> Vec<u64> {
        let Range { start, end } = self.span;
        let mut cells = vec![SHARED; ((end - start - 1) >> bits) as usize + 1];
        if cells.len() > self.tape_starts.len() {
            let ends = self.tape_starts[1..].iter().chain([&end]);
            for ((&from, &to), &first) in self.tape_starts.iter().zip(ends).zip(self.first_indices)
            {
                for cell in from.saturating_sub(start).div_ceil(1 << bits)..(to - start) >> bits {
                    cells[cell as usize] = first + (start + (cell << bits) - from);
                }
            }
        }
        cells
    }

    #[inline(always)]
    fn search(&self, row: u64) -> u64 {
        let place = self.span.start + row;
        let block = range_at(self.tape_starts, place);
        self.first_indices[block] + (place - self.tape_starts[block])
    }
}
