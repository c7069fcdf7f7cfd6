//! Best-fit decreasing over the counts of lengths: which lengths share each row.
//!
//! Rows with the same contents are one range, so the time and the memory depend on the number of
//! different lengths, and not on the number of documents.

use std::collections::BTreeMap;
use std::ops::Range;

/// Each of a range of rows takes `per_row` documents of one length.
struct Placement {
    /// The one before it in those rows.
    earlier: Option<u32>,
    length: u32,
    per_row: u32,
    first_row: u64,
    /// The slots of a length are numbered as they are filled.
    first_slot: u64,
}

pub(super) struct Slots {
    placements: Vec<Placement>,
    /// The first row of each range, in ascending order, and its last placement.
    ranges: Vec<(u64, u32)>,
    rows: u64,
}

impl Slots {
    /// `counts` has each length and its number of documents. Lengths fall, from `seq_len` to 1.
    pub fn new(counts: impl IntoIterator<Item = (u32, u64)>, seq_len: u32) -> Self {
        let mut placements = Vec::new();
        // By room and first row: the row past the last, and the last placement. The empty rows
        // have the most room, so they are used only when no other has enough.
        let mut open = BTreeMap::from([((seq_len, 0), (u64::MAX, None))]);
        for (length, count) in counts {
            let mut slot = 0;
            while slot < count {
                let (&(room, first_row), &(end, earlier)) =
                    open.range((length, 0)..).next().expect("there are always empty rows");
                // A row that has taken one is then the fullest, for as long as it has room.
                let per_row = u64::from(room / length).min(count - slot) as u32;
                let taken = ((count - slot) / u64::from(per_row)).min(end - first_row);
                open.remove(&(room, first_row));
                if first_row + taken < end {
                    open.insert((room, first_row + taken), (end, earlier));
                }
                let filled = (first_row + taken, Some(placements.len() as u32));
                open.insert((room - per_row * length, first_row), filled);
                placements.push(Placement {
                    earlier,
                    length,
                    per_row,
                    first_row,
                    first_slot: slot,
                });
                slot += taken * u64::from(per_row);
            }
        }
        let rows = open.last_key_value().map_or(0, |(&(_, first_empty), _)| first_empty);
        let mut ranges: Vec<_> =
            open.iter().filter_map(|(&(_, first), &(_, last))| Some((first, last?))).collect();
        ranges.sort_unstable();
        placements.shrink_to_fit();
        Self { placements, ranges, rows }
    }

    pub fn rows(&self) -> u64 {
        self.rows
    }

    /// Each length in a row, from the shortest up, and its slots there.
    pub fn of_row(&self, row: u64) -> impl Iterator<Item = (u32, Range<u64>)> {
        let (_, last) = self.ranges[self.ranges.partition_point(|range| range.0 <= row) - 1];
        let at = |number: u32| &self.placements[number as usize];
        std::iter::successors(Some(at(last)), move |placed| placed.earlier.map(at)).map(
            move |placed| {
                let per_row = u64::from(placed.per_row);
                let first = placed.first_slot + (row - placed.first_row) * per_row;
                (placed.length, first..first + per_row)
            },
        )
    }

    pub fn row_of(&self, length: u32, slot: u64) -> u64 {
        let is_not_after =
            |p: &Placement| p.length > length || (p.length == length && p.first_slot <= slot);
        let placed = &self.placements[self.placements.partition_point(is_not_after) - 1];
        placed.first_row + (slot - placed.first_slot) / u64::from(placed.per_row)
    }
}
