//! One node of a mixture: a random-access split of a stream between two children.
//!
//! Each of the lighter child's draws falls at a hashed point of a stretch of its own. So its count
//! is always within 1 of its target, and every position is equally likely to be its own, whatever
//! stride a rank reads at. Plain rounding has the first property but is periodic: at 1:1, each of
//! two ranks would see one source only. A count costs two hashes, at any position.
//!
//! # Derivation
//!
//! Let the share be p <= 1/2, and lay position t over [tp, (t + 1)p) on a line. *Stretch* j is
//! [j, j + 1), and draw j has a uniform point u in it. If each draw took the position under its
//! point, then with tp = j + f the first t positions would hold j + [u < f] draws, and a position
//! inside a stretch would be light with probability p.
//!
//! A position on a *seam* has a length a in stretch j - 1, and f = p - a in stretch j. Both draws
//! may fall on it, and it can hold one. The earlier has first claim, which it uses with probability
//! a. For the position still to be light with probability p, the later must take it with
//! probability f / (1 - a) when it is free. So it does if u < f / (1 - a), that is u < f + ua,
//! which needs no division. A draw that is shut out, with u < f, takes the next position instead.
//! That one loses u from f to f / (1 - a) when the seam is free, a mass of af, and gains u < f when
//! it is not, also af. So it too is light with probability p.
//!
//! That next position ends at f + p < 2p <= 1, inside the stretch. So nothing is ever displaced onto
//! a seam, and a count depends on two draws at most. In the code, p, f, a and u are in units of
//! 2**-64, and ua is the product of their high halves.

use std::ops::Range;

use crate::backend::{Kernel, Lanes, Marked};
use crate::key::Key;

/// Marks a routed position as the lighter child's.
pub(super) const LIGHT: u64 = u64::MARK;

#[derive(Clone, Copy)]
pub(super) struct Split {
    /// The lighter child's share, in units of 2**-64: at most a half.
    share: u64,
    /// 1 / p with 16 fraction bits, or 0 if p is too small for [`ListKernel`].
    reciprocal: u32,
    key: Key,
}

impl Split {
    pub fn new(light: u64, heavy: u64, key: Key) -> Self {
        let share = (u128::from(light) << 64) / u128::from(light + heavy);
        let reciprocal = if share >= 1 << 50 { (1 << 80) / share } else { 0 };
        Self { share: share as u64, reciprocal: reciprocal as u32, key }
    }

    /// How many of the first `t` positions go to the lighter child.
    pub fn light_count(self, t: u64) -> u64 {
        let (stretch, into) = self.place(t);
        let (previous, own) = (self.key.with(stretch.wrapping_sub(1)).0, self.key.with(stretch).0);
        stretch + u64::from(self.has_drawn(previous, own, into))
    }

    pub fn can_list(self) -> bool {
        self.reciprocal > 0
    }

    /// The stretch in which position `t` starts, and how far into it.
    #[inline(always)]
    fn place(self, t: u64) -> (u64, u64) {
        let product = u128::from(t) * u128::from(self.share);
        ((product >> 64) as u64, product as u64)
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

/// [`Split::route`] over many positions, in place. It marks the light ones' slots too.
pub(super) struct RouteKernel<'a>(pub Split, pub &'a mut [u64], pub &'a mut [u16]);

impl Kernel for RouteKernel<'_> {
    #[inline(always)]
    fn run<const N: usize, L: Lanes>(self, _: L) {
        let Self(split, positions, slots) = self;
        for t in &mut *positions {
            *t = split.route(*t);
        }
        for (slot, routed) in slots.iter_mut().zip(positions) {
            *slot |= (*routed >> 48) as u16 & u16::MARK;
        }
    }
}

/// Lists which positions of some runs are the lighter child's, at one hash for each of those.
///
/// The split must be one that [`Split::can_list`].
pub(super) struct ListKernel<'a> {
    pub split: Split,
    /// At most [`MAX_LISTED`] positions in all. They become the heavier child's runs.
    pub runs: &'a mut [Range<u64>],
    pub light_runs: &'a mut Vec<Range<u64>>,
    /// One for each position of the runs, laid end to end. The light ones get a mark.
    pub slots: &'a mut [u16],
}

pub(super) const MAX_LISTED: usize = u16::MARK as usize;
/// Draws are listed this many at a time, so that no loop has a scalar tail.
const BLOCK: usize = 8;

impl Kernel for ListKernel<'_> {
    #[inline(always)]
    fn run<const N: usize, L: Lanes>(self, _: L) {
        let Self { split, runs, light_runs, slots } = self;
        let (mut hashes, mut places, mut run_place) = ([0; 16 * BLOCK + 1], [0; 16 * BLOCK], 0);
        for run in runs {
            let (first, end) = (split.light_count(run.start), split.light_count(run.end));
            // Two positions early, since a displaced draw's point lies before its position.
            let origin = (i128::from(run.start) - 2) * i128::from(split.share);
            for draw in (first..end).step_by(hashes.len() - 1) {
                let count = ((end - draw) as usize).min(hashes.len() - 1);
                let padded = count.next_multiple_of(BLOCK);
                hashes[0] = split.key.with(draw.wrapping_sub(1)).0;
                for (at, hash) in hashes[1..padded + 1].iter_mut().enumerate() {
                    *hash = split.key.with(draw + at as u64).0;
                }
                let lead = (i128::from(draw) << 64) - origin;
                list(split, lead, &hashes[..=padded], run_place - 2, &mut places[..padded]);
                places[..count].iter().for_each(|&place| slots[usize::from(place)] |= u16::MARK);
            }
            run_place += (run.end - run.start) as i64;
            light_runs.push(first..end);
            *run = run.start - first..run.end - end;
        }
    }
}

/// The positions of consecutive draws, from their hashes and the one before.
///
/// Positions count from an origin, which is numbered `origin_place`, and which lies `lead` before
/// the first draw's stretch on the line.
#[inline(always)]
fn list(split: Split, lead: i128, hashes: &[u64], origin_place: i64, out: &mut [u16]) {
    let (share, coarse_lead, fine_lead) = (split.share, (lead >> 48) as u64, lead as u64);
    let (earlier, hashes) = (&hashes[..out.len()], &hashes[1..][..out.len()]);
    for at in 0..out.len() {
        let (draw, previous, own) = (at as u64, earlier[at], hashes[at]);
        // The position under the draw's point is a quotient by p. The point's truncation costs it
        // less than 1/2, and the reciprocal's less than 1/3, so it is 1 short at most.
        let point = coarse_lead.wrapping_add(draw << 16).wrapping_add(own >> 48) as u32;
        let quotient = (u64::from(point) * u64::from(split.reciprocal)) >> 32;
        let rest = fine_lead.wrapping_add(own).wrapping_sub(quotient.wrapping_mul(share));
        let is_short = rest.wrapping_sub(share) as i64 >= 0;
        let rest = if is_short { rest - share } else { rest };
        // If that position starts in the stretch before, the draw is there or at the next one.
        // Otherwise it is there, unless the raised chance has put it on the seam just before.
        let is_seam = rest > own;
        let overhang = rest.wrapping_sub(own).wrapping_add(if is_seam { 0 } else { share });
        let is_raised =
            (own < rest + share) & ((rest as i64) < ((own >> 32) * (overhang >> 32)) as i64);
        let is_free = previous < overhang.wrapping_neg();
        let position = quotient + u64::from(is_short) + u64::from(is_seam)
            - u64::from(is_free & (is_seam | is_raised));
        out[at] = (position as i64 + origin_place) as u16;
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
                backend.run(RouteKernel(split, &mut routed, &mut [0; 100]));
                for (t, routed) in (first..).zip(routed) {
                    let (count, next) = (split.light_count(t), split.light_count(t + 1));
                    let target = u128::from(t) * u128::from(split.share);
                    prop_assert!(target.abs_diff(u128::from(count) << 64) < 1 << 64);
                    prop_assert!(next - count <= 1);
                    prop_assert_eq!(routed, if next > count { count | LIGHT } else { t - count });
                }
            }
        }

        #[test]
        fn the_listed_positions_are_the_routed_ones(
            (light, ratio, key) in (1..1000u64, (0..16_000_000u64, 0..25u32), any::<u64>()),
            (first, shift) in (0..LIGHT - (1 << 16), 0..64u32),
            len in (0..16u32).prop_map(|shift| MAX_LISTED as u64 >> shift),
        ) {
            let split = Split::new(light, light + (ratio.0 >> ratio.1) * light / 1000, Key(key));
            let run = first >> shift..(first >> shift) + len;
            let mark = |t| if split.route(t) >= LIGHT { u16::MARK } else { 0 };
            let routed: Vec<u16> = run.clone().map(mark).collect();
            for backend in Backend::available() {
                let (mut light_runs, mut slots) = (vec![], vec![0; len as usize]);
                let runs = &mut [run.clone()];
                backend.run(ListKernel { split, runs, light_runs: &mut light_runs, slots: &mut slots });
                prop_assert_eq!(&slots, &routed);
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
