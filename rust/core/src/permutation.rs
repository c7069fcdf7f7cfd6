//! The shuffle: a mixed-radix Feistel network with cycle walking, O(1) in time and memory.
//!
//! A position splits into a low half with a power-of-two radix and a high half whose radix is just
//! large enough. So nothing divides, both halves fit 32-bit lanes, and only about one position in
//! sqrt(n) lands past the end and has to walk. `docs/orders.md` is the specification.

use crate::backend::{Backend, Kernel, Lanes, Plain};
use crate::error::{MAX_LEN, check_range};
use crate::key::{Key, Purpose};
use crate::{Order, Poll, Result};

const MAX_ROUND_PAIRS: usize = 16;
/// The most values that any back end takes at a time.
const MAX_BLOCK: usize = 128;

/// A seeded bijection on `0..n`.
#[derive(Clone, Debug)]
pub struct Permutation {
    n: u64,
    low_bits: u32,
    high_radix: u32,
    round_pairs: usize,
    round_keys: [[u32; 2]; MAX_ROUND_PAIRS],
    inverted: bool,
}

impl Permutation {
    pub fn new(n: u64, seed: u64, epoch: u64) -> Result<Self> {
        check_range("n", n, 0, MAX_LEN)?;
        Ok(Self::keyed(n, Key::new(Purpose::Shuffle, seed).with(epoch)))
    }

    pub(crate) fn keyed(n: u64, key: Key) -> Self {
        let bits = u64::BITS - n.saturating_sub(1).leading_zeros();
        let low_bits = bits.div_ceil(2).max(1);
        // Narrow halves collide often, and then neighbours keep their gap: they need more rounds.
        let round_pairs = match n {
            0..=32 => MAX_ROUND_PAIRS,
            33..=512 => 8,
            513..=524_288 => 6,
            _ => 4,
        };
        let key = key.with(n);
        let mut round_keys = [[0; 2]; MAX_ROUND_PAIRS];
        for (pair, keys) in (0..).zip(&mut round_keys[..round_pairs]) {
            let Key(word) = key.with(pair);
            *keys = [word as u32, (word >> 32) as u32];
        }
        let high_radix = n.div_ceil(1 << low_bits) as u32;
        Self { n, low_bits, high_radix, round_pairs, round_keys, inverted: false }
    }

    /// The permutation that undoes this one.
    pub fn inverse(&self) -> Self {
        Self { inverted: !self.inverted, ..*self }
    }

    /// The value at `position`, which must be below n.
    pub(crate) fn at(&self, position: u64) -> u64 {
        let mut value = [position];
        self.walk::<1, _>(Plain, &mut value);
        value[0]
    }

    /// [`Order::map`], which cannot fail here.
    pub(crate) fn map(&self, positions: &mut [u64]) {
        self.map_on(Backend::active(), positions);
    }

    fn map_on(&self, backend: Backend, positions: &mut [u64]) {
        backend.run(MapKernel { permutation: self, positions });
    }

    #[inline(always)]
    fn walk<const N: usize, L: Lanes>(&self, lanes: L, values: &mut [u64]) {
        let mut suspects = self.encipher::<N, L>(lanes, values);
        while suspects != 0 {
            let vector = suspects.trailing_zeros() as usize;
            self.walk_strays(&mut values[vector * L::WIDTH..][..L::WIDTH]);
            suspects &= suspects - 1;
        }
    }

    #[cold]
    fn walk_strays(&self, values: &mut [u64]) {
        for value in values {
            while *value >= self.n {
                self.encipher::<1, _>(Plain, std::slice::from_mut(value));
            }
        }
    }

    /// Enciphers `N` vectors' worth of values, and gives a bit for each that may hold a stray.
    ///
    /// Each stage runs over all the vectors before the next starts. Left to itself, the compiler
    /// finishes one vector's chain of multiplies first, and the CPU waits on their latency.
    #[inline(always)]
    fn encipher<const N: usize, L: Lanes>(&self, lanes: L, values: &mut [u64]) -> u32 {
        let (bits, values) = (self.low_bits, &mut values[..N * L::WIDTH]);
        let (mask, radix) = (lanes.splat(u32::MAX >> (32 - bits)), lanes.splat(self.high_radix));
        let (mut low, mut high) = ([mask; N], [mask; N]);
        for at in 0..N {
            (low[at], high[at]) = lanes.split(&values[at * L::WIDTH..][..L::WIDTH], bits);
            low[at] = lanes.and(low[at], mask);
        }
        let round_keys = &self.round_keys[..self.round_pairs];
        if self.inverted {
            for &[high_key, low_key] in round_keys.iter().rev() {
                let mixed = scramble(lanes, high, low_key);
                for at in 0..N {
                    let step = lanes.shift_right(mixed[at], 32 - bits);
                    low[at] = lanes.and(lanes.sub(low[at], step), mask);
                }
                let mixed = scramble(lanes, low, high_key);
                for at in 0..N {
                    let step = lanes.sub(radix, lanes.scale(mixed[at], self.high_radix));
                    high[at] = add_modulo(lanes, high[at], step, radix);
                }
            }
        } else {
            for &[high_key, low_key] in round_keys {
                let mixed = scramble(lanes, low, high_key);
                for at in 0..N {
                    let step = lanes.scale(mixed[at], self.high_radix);
                    high[at] = add_modulo(lanes, high[at], step, radix);
                }
                let mixed = scramble(lanes, high, low_key);
                for at in 0..N {
                    let step = lanes.shift_right(mixed[at], 32 - bits);
                    low[at] = lanes.and(lanes.add(low[at], step), mask);
                }
            }
        }
        let mut highest = high[0];
        for at in 0..N {
            lanes.join(low[at], high[at], bits, &mut values[at * L::WIDTH..][..L::WIDTH]);
            highest = lanes.max(highest, high[at]);
        }
        let (last, mut suspects) = (self.high_radix - 1, 0);
        if lanes.contains(highest, last) {
            for (at, high) in high.into_iter().enumerate() {
                suspects |= u32::from(lanes.contains(high, last)) << at;
            }
        }
        suspects
    }
}

/// The round function. Only its high bits are well mixed, and only they are used.
#[inline(always)]
fn scramble<const N: usize, L: Lanes>(
    lanes: L,
    mut halves: [L::Vector; N],
    key: u32,
) -> [L::Vector; N] {
    for x in &mut halves {
        *x = lanes.mul(lanes.xor(*x, lanes.splat(key)), lanes.splat(0x85EB_CA6B));
    }
    for x in &mut halves {
        *x = lanes.mul(lanes.xor(*x, lanes.shift_right(*x, 15)), lanes.splat(0xC2B2_AE35));
    }
    halves
}

/// For a sum below 2 x radix, which is at most 2**32. It has no branch.
#[inline(always)]
fn add_modulo<L: Lanes>(lanes: L, a: L::Vector, b: L::Vector, radix: L::Vector) -> L::Vector {
    let sum = lanes.add(a, b);
    lanes.min(sum, lanes.sub(sum, radix))
}

struct MapKernel<'a> {
    permutation: &'a Permutation,
    positions: &'a mut [u64],
}

impl Kernel for MapKernel<'_> {
    #[inline(always)]
    fn run<const N: usize, L: Lanes>(self, lanes: L) {
        let mut blocks = self.positions.chunks_exact_mut(N * L::WIDTH);
        for block in &mut blocks {
            self.permutation.walk::<N, L>(lanes, block);
        }
        let rest = blocks.into_remainder();
        if rest.len() <= 2 {
            rest.iter_mut().for_each(|value| *value = self.permutation.at(*value));
        } else {
            let block = &mut [rest[0]; MAX_BLOCK][..N * L::WIDTH];
            block[..rest.len()].copy_from_slice(rest);
            // A row of the tape is often this short.
            if rest.len() <= 2 * L::WIDTH {
                self.permutation.walk::<2, L>(lanes, block);
            } else {
                self.permutation.walk::<N, L>(lanes, block);
            }
            rest.copy_from_slice(&block[..rest.len()]);
        }
    }
}

impl Order for Permutation {
    fn size(&self) -> u64 {
        self.n
    }

    fn map(&self, positions: &mut [u64]) -> Result<()> {
        Permutation::map(self, positions);
        Ok(())
    }

    fn positions_of(&self, index: u64, _: Poll) -> Result<Vec<u64>> {
        Ok(Vec::from_iter((index < self.n).then(|| self.inverse().at(index))))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn assert_bijection(n: u64, backend: Backend) {
        let mut values: Vec<u64> = (0..n).collect();
        Permutation::new(n, n, 1).unwrap().map_on(backend, &mut values);
        values.sort_unstable();
        assert!(values.into_iter().eq(0..n), "n = {n} on {}", backend.name());
    }

    #[test]
    fn every_back_end_is_a_bijection() {
        let around_powers = (11..=20).flat_map(|k| [(1 << k) - 1, 1 << k, (1 << k) + 1]);
        for n in (0..=2000).chain(around_powers) {
            Backend::available().into_iter().for_each(|backend| assert_bijection(n, backend));
        }
    }

    #[test]
    fn sizes_past_a_signed_index_are_refused() {
        assert!(Permutation::new(MAX_LEN, 0, 0).is_ok());
        assert!(Permutation::new(MAX_LEN + 1, 0, 0).is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn back_ends_agree_and_invert(
            n in (1..=MAX_LEN, 0..63u32).prop_map(|(n, shift)| (n >> shift).max(1)),
            (seed, epoch) in any::<(u64, u64)>(),
            words in prop::collection::vec(any::<u64>(), 0..200),
        ) {
            let permutation = Permutation::new(n, seed, epoch).unwrap();
            let positions: Vec<u64> = words.iter().map(|word| word % n).chain([n - 1]).collect();
            let expected: Vec<u64> = positions.iter().map(|&p| permutation.at(p)).collect();
            for backend in Backend::available() {
                let mut values = positions.clone();
                permutation.map_on(backend, &mut values);
                prop_assert_eq!(&values, &expected);
                permutation.inverse().map_on(backend, &mut values);
                prop_assert_eq!(&values, &positions);
            }
        }
    }
}
