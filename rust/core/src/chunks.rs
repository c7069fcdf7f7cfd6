//! A shuffle of chunks of neighbours, each of which storage can give in one request.

use std::sync::Arc;

use crate::error::{MAX_LEN, check_range};
use crate::key::{Key, Purpose};
use crate::{Laps, Order, Permutation, Poll, Result, ShuffledLaps};

const BLOCK: usize = 256;

/// What decides every lap's order, but for its size.
#[derive(Clone, Copy)]
pub struct Shuffling {
    pub seed: u64,
    /// The id of a mixture's source, if the mixture shuffles it.
    pub source: Option<u64>,
    /// 1 gives the full shuffle.
    pub chunk: u64,
}

/// The indices lie in a ring, which is cut into chunks from `offset` on.
///
/// What is left over comes last, so that chunks stay aligned with the batches.
pub struct Chunked {
    size: u64,
    chunk: u64,
    offset: u64,
    chunks: Permutation,
}

impl Chunked {
    pub fn new(size: u64, Shuffling { seed, source, chunk }: Shuffling, lap: u64) -> Result<Self> {
        check_range("n", size, 0, MAX_LEN)?;
        check_range("chunk", chunk, 1, MAX_LEN)?;
        let (offset, chunks) = match source {
            None if chunk == 1 => (0, Permutation::new(size, seed, lap)?),
            Some(id) if chunk == 1 => (0, ShuffledLaps::new(size, seed, id).permutation(lap)),
            _ => {
                let reader = source.map_or(0, |id| id.wrapping_add(1));
                let key = Key::new(Purpose::Chunks, seed).with(reader).with(lap);
                (key.with(0).below(size), Permutation::keyed(size / chunk, key.with(1)))
            }
        };
        Ok(Self { size, chunk, offset, chunks })
    }

    /// The positions that whole chunks take.
    fn whole(&self) -> u64 {
        self.size - self.size % self.chunk
    }

    fn moved(&self, chunks: &Permutation, place: u64) -> u64 {
        if place >= self.whole() {
            return place;
        }
        chunks.at(place / self.chunk) * self.chunk + place % self.chunk
    }

    pub(crate) fn at(&self, position: u64) -> u64 {
        (self.moved(&self.chunks, position) + self.offset) % self.size
    }

    pub(crate) fn position_of(&self, index: u64) -> u64 {
        self.moved(&self.chunks.inverse(), (index + self.size - self.offset) % self.size)
    }
}

impl Order for Chunked {
    fn size(&self) -> u64 {
        self.size
    }

    fn map(&self, positions: &mut [u64]) -> Result<()> {
        let whole = self.whole();
        for positions in positions.chunks_mut(BLOCK) {
            let chunks = &mut [0; BLOCK][..positions.len()];
            if whole > 0 {
                for (chunk, position) in chunks.iter_mut().zip(&*positions) {
                    *chunk = (*position).min(whole - 1) / self.chunk;
                }
                self.chunks.map(chunks);
            }
            for (position, chunk) in positions.iter_mut().zip(chunks) {
                if *position < whole {
                    *position = *chunk * self.chunk + *position % self.chunk;
                }
                let index = *position + self.offset;
                *position = index.checked_sub(self.size).unwrap_or(index);
            }
        }
        Ok(())
    }

    fn positions_of(&self, index: u64, _: Poll) -> Result<Vec<u64>> {
        Ok(Vec::from_iter((index < self.size).then(|| self.position_of(index))))
    }
}

/// A mixture's source of this size.
pub struct ChunkedLaps(pub u64, pub Shuffling);

impl Laps for ChunkedLaps {
    fn lap_len(&self) -> u64 {
        self.0
    }

    fn order(&self, lap: u64) -> Result<Arc<dyn Order>> {
        Ok(Arc::new(Chunked::new(self.0, self.1, lap)?))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn it_is_a_permutation_with_its_inverse(size in 0..600u64, chunk in 1..40u64, seed: u64) {
            let order = Chunked::new(size, Shuffling { seed, source: None, chunk }, 3).unwrap();
            let mut indices: Vec<_> = (0..size).collect();
            order.map(&mut indices).unwrap();
            for (position, index) in (0..).zip(indices) {
                prop_assert_eq!((order.at(position), order.position_of(index)), (index, position));
            }
        }
    }
}
