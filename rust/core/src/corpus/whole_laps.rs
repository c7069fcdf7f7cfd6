//! The laps that follow a rest: one endless stream of the whole corpus's sequences.
//!
//! A sampler knows one size for a dataset. So draw `index` of the dataset's lap `lap` stands for
//! position `lap * size + index`, where the rest's own rows come first and the stream follows.

use std::ops::Range;

use crate::{Chunked, Result, Shuffling};

/// The orders in which a source would have gone on.
#[derive(Clone, Copy)]
pub struct LaterLaps {
    /// The lap that follows the rest's.
    pub first: u64,
    pub shuffling: Shuffling,
}

pub(super) struct WholeLaps {
    /// How many sequences the whole corpus has.
    count: u64,
    later: LaterLaps,
    rest_rows: u64,
}

impl WholeLaps {
    pub fn new(count: u64, later: LaterLaps, rest_rows: u64) -> Self {
        Self { count, later, rest_rows }
    }

    /// The dataset's size. It is a whole lap's if the rest is empty.
    pub fn size(&self) -> u64 {
        if self.rest_rows > 0 { self.rest_rows } else { self.count }
    }

    /// Where a lap of the dataset starts in the stream, unless it is the rest.
    fn start_of(&self, lap: u64) -> Option<u128> {
        (u128::from(lap) * u128::from(self.size())).checked_sub(self.rest_rows.into())
    }

    /// The corpus's lap that holds a position of the stream, its order, and the position in it.
    fn lap_at(&self, position: u128) -> Result<(u64, Chunked, u64)> {
        let (count, LaterLaps { first, shuffling }) = (self.count, self.later);
        let lap = first.wrapping_add((position / u128::from(count)) as u64);
        let order = Chunked::new(count, shuffling, lap)?;
        Ok((lap, order, (position % u128::from(count)) as u64))
    }

    /// The whole corpus's sequence and lap that a draw stands for, unless it is of the rest.
    pub fn draw(&self, index: u64, lap: u64) -> Result<Option<(u64, u64)>> {
        let Some(start) = self.start_of(lap) else { return Ok(None) };
        let (lap, order, position) = self.lap_at(start + u128::from(index))?;
        Ok(Some((order.at(position), lap)))
    }

    /// The draws of a lap that stand for the sequences which `in_lap` gives for each of the whole
    /// corpus's laps. They are in no order, and `None` for the rest's own lap.
    pub fn holding(
        &self,
        lap: u64,
        in_lap: impl Fn(u64) -> Result<Vec<Range<u64>>>,
    ) -> Result<Option<Vec<Range<u64>>>> {
        let Some(start) = self.start_of(lap) else { return Ok(None) };
        let (mut found, mut done) = (Vec::new(), 0);
        while done < self.size() {
            let (lap, order, first) = self.lap_at(start + u128::from(done))?;
            let len = (self.count - first).min(self.size() - done);
            for sequence in in_lap(lap)?.into_iter().flatten() {
                let within = order.position_of(sequence).checked_sub(first).filter(|&at| at < len);
                found.extend(within.map(|at| done + at..done + at + 1));
            }
            done += len;
        }
        Ok(Some(found))
    }
}
