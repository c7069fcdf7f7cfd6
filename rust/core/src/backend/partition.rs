//! A stable partition by each value's top bit, without branches.

use std::ops::{BitAnd, Not};

use bytemuck::Pod;

use super::{Backend, Isa};

/// An integer whose top bit is a mark.
pub(crate) trait Marked: Pod + Ord + BitAnd<Output = Self> + Not<Output = Self> {
    const MARK: Self;
}

impl Marked for u16 {
    const MARK: Self = 1 << 15;
}

impl Marked for u64 {
    const MARK: Self = 1 << 63;
}

impl Backend {
    /// Moves the marked values behind the rest, and clears their marks. Returns how many the rest
    /// are. `spare` must be as long as `values`.
    pub(crate) fn partition<T: Marked>(self, values: &mut [T], spare: &mut [T]) -> usize {
        let (read, moved) = match self.0 {
            Isa::Scalar | Isa::Portable => (0, 0),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(isa) => isa.sift(values, spare),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(isa) => isa.avx2().sift(values, spare),
        };
        let moved = sift(values, spare, read, moved);
        let rest = values.len() - moved;
        values[rest..].copy_from_slice(&spare[..moved]);
        rest
    }
}

/// From `read` on, moves the marked values to `to` and closes their gaps. Returns how many it holds.
fn sift<T: Marked>(values: &mut [T], to: &mut [T], read: usize, mut moved: usize) -> usize {
    for at in read..values.len() {
        let value = values[at];
        (values[at - moved], to[moved]) = (value, value & !T::MARK);
        moved += usize::from(value >= T::MARK);
    }
    moved
}

#[cfg(target_arch = "x86_64")]
mod vectors {
    use std::arch::x86_64::*;

    use bytemuck::{Pod, cast, cast_slice, pod_read_unaligned};

    use super::super::x86::Avx2;
    use super::Marked;

    /// For each mask of lanes, the shuffle that brings those to the front. A lane has two halves.
    const fn shuffles<const MASKS: usize, const HALVES: usize>() -> [[u8; HALVES]; MASKS] {
        let (mut table, mut mask) = ([[0; HALVES]; MASKS], 0);
        while mask < MASKS {
            let (mut half, mut kept) = (0, 0);
            while half < HALVES {
                table[mask][kept] = half as u8;
                kept += mask >> (half / 2) & 1;
                half += 1;
            }
            mask += 1;
        }
        table
    }

    static EIGHT_LANES: [[u8; 16]; 256] = shuffles();
    static FOUR_LANES: [[u8; 8]; 16] = shuffles();

    /// Whole vectors are stored, and what follows the kept lanes is overwritten by the next store.
    #[inline(always)]
    fn sift<T: Marked, V: Pod, const WIDTH: usize>(
        values: &mut [T],
        to: &mut [T],
        marks_of: impl Fn(V) -> usize,
        to_front: impl Fn(V, usize) -> V,
    ) -> (usize, usize) {
        let (mut read, mut moved) = (0, 0);
        while let Some(lanes) = values.get(read..read + WIDTH) {
            let marks = marks_of(pod_read_unaligned(cast_slice(lanes)));
            let cleared: [T; WIDTH] = std::array::from_fn(|lane| lanes[lane] & !T::MARK);
            let cleared = pod_read_unaligned(cast_slice(&cleared));
            let rest = to_front(cleared, marks ^ ((1 << WIDTH) - 1));
            values[read - moved..][..WIDTH].copy_from_slice(cast_slice(&[rest]));
            to[moved..][..WIDTH].copy_from_slice(cast_slice(&[to_front(cleared, marks)]));
            (read, moved) = (read + WIDTH, moved + marks.count_ones() as usize);
        }
        (read, moved)
    }

    impl Avx2 {
        /// Sifts the whole vectors of `values`. Returns how many values it read, and how many it moved.
        pub(super) fn sift<T: Marked>(self, values: &mut [T], to: &mut [T]) -> (usize, usize) {
            #[target_feature(enable = "avx2,popcnt")]
            fn compiled<T: Marked>(values: &mut [T], to: &mut [T]) -> (usize, usize) {
                match size_of::<T>() {
                    2 => sift::<_, _, 8>(
                        values,
                        to,
                        |lanes| usize::from(_mm_movemask_epi8(_mm_packs_epi16(lanes, lanes)) as u8),
                        |lanes, mask| _mm_shuffle_epi8(lanes, cast(EIGHT_LANES[mask])),
                    ),
                    8 => sift::<_, __m256i, 4>(
                        values,
                        to,
                        |lanes| _mm256_movemask_pd(cast(lanes)) as usize,
                        |lanes, mask| {
                            let halves = _mm256_cvtepu8_epi32(cast([FOUR_LANES[mask]; 2]));
                            _mm256_permutevar8x32_epi32(lanes, halves)
                        },
                    ),
                    _ => (0, 0),
                }
            }
            // SAFETY: `self` came from `detect`.
            unsafe { compiled(values, to) }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fmt::Debug;

    use proptest::prelude::*;

    use super::*;

    fn check<T: Marked + Debug>(values: Vec<T>) {
        let (rest, marked): (Vec<T>, Vec<T>) = values.iter().partition(|&&value| value < T::MARK);
        let cleared = marked.into_iter().map(|value| value & !T::MARK);
        let expected: Vec<T> = rest.iter().copied().chain(cleared).collect();
        for backend in Backend::available() {
            let mut found = values.clone();
            assert_eq!(backend.partition(&mut found, &mut values.clone()), rest.len());
            assert_eq!(found, expected, "on {}", backend.name());
        }
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn every_back_end_keeps_both_sides_in_order(
            words in prop::collection::vec(any::<u64>(), 0..300),
        ) {
            check(words.iter().map(|&word| word as u16).collect());
            check(words);
        }
    }
}
