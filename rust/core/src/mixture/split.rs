//! One node of a mixture: a random-access split of a stream between two children.
//!
//! With share p, the lighter child's draw j falls at a hashed point of the stretch from j/p to
//! (j + 1)/p. So its count is always within 1 of t x p, and every position is its own with
//! probability p, whatever stride a rank reads at. Plain rounding has the first property but is
//! periodic: at 1:1, each of two ranks would see one source only.

use crate::backend::{Kernel, Lanes};
use crate::key::Key;

/// Marks a routed position as the lighter child's.
pub(super) const LIGHT: u64 = 1 << 63;

#[derive(Clone, Copy)]
pub(super) struct Split {
    /// The lighter child's share, in units of 2**-64: at most a half.
    share: u64,
    key: Key,
}

impl Split {
    pub fn new(light: u64, heavy: u64, key: Key) -> Self {
        Self { share: ((u128::from(light) << 64) / u128::from(light + heavy)) as u64, key }
    }

    /// How many of the first `t` positions go to the lighter child.
    pub fn light_count(self, t: u64) -> u64 {
        let (stretch, into) = widening_mul(t, self.share);
        let (previous, own) = (self.key.with(stretch.wrapping_sub(1)).0, self.key.with(stretch).0);
        stretch + u64::from(self.has_drawn(previous, own, into))
    }

    /// Position `t`'s number in its child's stream, marked with [`LIGHT`] for the lighter child.
    #[inline(always)]
    pub fn route(self, t: u64) -> u64 {
        let (stretch, into) = widening_mul(t, self.share);
        let next_into = into.wrapping_add(self.share);
        let crosses = next_into < into;
        // The counts at t and t + 1 never need both neighbours, so two hashes serve.
        let neighbour =
            self.key.with(if crosses { stretch + 1 } else { stretch.wrapping_sub(1) }).0;
        let own = self.key.with(stretch).0;
        let before = u64::from(self.has_drawn(neighbour, own, into));
        let after = match crosses {
            true => 1 + u64::from(self.has_drawn(own, neighbour, next_into)),
            false => u64::from(own < next_into),
        };
        let count = stretch + before;
        if after > before { count | LIGHT } else { t - count }
    }

    /// Whether the draw with hash `own` has been made, `into` of the way through its stretch.
    #[inline(always)]
    fn has_drawn(self, previous: u64, own: u64, into: u64) -> bool {
        // A position on the seam of two stretches can hold one draw only. The earlier stretch has
        // first claim, and the later one's chance is raised to make up for the times it loses.
        let overhang = self.share.wrapping_sub(into);
        let is_free = previous < overhang.wrapping_neg();
        let raised = into.wrapping_add((own >> 32) * (overhang >> 32));
        if into < self.share { is_free & (own < raised) } else { own < into }
    }
}

/// The high and low words of a product, from 32-bit halves, since `u128` does not vectorise.
#[inline(always)]
fn widening_mul(a: u64, b: u64) -> (u64, u64) {
    const HALF: u64 = 0xFFFF_FFFF;
    let lowest = (a & HALF) * (b & HALF);
    let middle = (a >> 32) * (b & HALF) + (lowest >> 32);
    let other_middle = (a & HALF) * (b >> 32) + (middle & HALF);
    let high = (a >> 32) * (b >> 32) + (middle >> 32) + (other_middle >> 32);
    (high, other_middle << 32 | lowest & HALF)
}

/// [`Split::route`] over many positions, in place.
pub(super) struct RouteKernel<'a>(pub Split, pub &'a mut [u64]);

impl Kernel for RouteKernel<'_> {
    #[inline(always)]
    fn run<const N: usize, L: Lanes>(self, _: L) {
        let Self(split, positions) = self;
        for t in positions {
            *t = split.route(*t);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Backend;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn routing_follows_a_count_within_one_of_its_target(
            (light, extra, key) in (1..1000u64, 0..1000u64, any::<u64>()),
            first in (0..LIGHT - 200, 0..64u32).prop_map(|(t, shift)| t >> shift),
        ) {
            let split = Split::new(light, light + extra, Key(key));
            for backend in Backend::available() {
                let mut routed: Vec<u64> = (first..first + 100).collect();
                backend.run(RouteKernel(split, &mut routed));
                for (t, routed) in (first..).zip(routed) {
                    let (count, next) = (split.light_count(t), split.light_count(t + 1));
                    let target = u128::from(t) * u128::from(split.share);
                    prop_assert!(target.abs_diff(u128::from(count) << 64) < 1 << 64);
                    prop_assert!(next - count <= 1);
                    prop_assert_eq!(routed, if next > count { count | LIGHT } else { t - count });
                }
            }
        }
    }

    #[test]
    fn positions_on_a_seam_are_not_favoured() {
        // At 2:3, one position in five lies on a seam.
        let (split, periods) = (Split::new(2, 3, Key(7)), 1_000_000);
        for rank in 0..5 {
            let light = (0..periods).filter(|i| split.route(5 * i + rank) >= LIGHT).count();
            assert!((light as f64 / periods as f64 - 0.4).abs() < 0.002, "rank {rank}: {light}");
        }
    }
}
