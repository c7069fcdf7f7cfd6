//! A weighted blend of sources, each read in shuffled laps. Memory is O(sources x phases).

mod split;
mod tree;

use std::ops::Range;
use std::sync::Arc;

use self::tree::Tree;
use crate::error::{MAX_LEN, check_range, reserve};
use crate::key::{Key, Purpose};
use crate::order::{for_each_run, offsets, part_at};
use crate::weights::{count_positive, to_integers};
use crate::{Error, Order, Permutation, Poll, Result};

/// A stretch of the run with fixed weights.
struct Phase {
    tree: Tree,
    drawn_before: Vec<u64>,
}

/// The whole run: one stream over absolute positions, which epochs cut into equal parts.
pub struct Mixture {
    offsets: Vec<u64>,
    phase_starts: Vec<u64>,
    phases: Vec<Phase>,
    lap_key: Key,
}

impl Mixture {
    /// `schedule` lists (absolute position, weights), ascending from position 0.
    pub fn new(sizes: &[u64], schedule: &[(u64, Vec<f64>)], seed: u64) -> Result<Self> {
        let phase_starts: Vec<u64> = schedule.iter().map(|(start, _)| *start).collect();
        if phase_starts.first() != Some(&0)
            || !phase_starts.is_sorted_by(|a, b| a < b && *b <= MAX_LEN)
        {
            let message = format!("a schedule must ascend from position 0, got {phase_starts:?}");
            return Err(Error::Invalid(message));
        }
        let (offsets, phases) = (offsets("sources", sizes)?, Vec::new());
        let mut mixture =
            Self { offsets, phase_starts, phases, lap_key: Key::new(Purpose::MixtureLap, seed) };
        for (start, weights) in schedule {
            count_positive(weights)?;
            if weights.len() != sizes.len()
                || sizes.iter().zip(weights).any(|(&n, &w)| n == 0 && w > 0.0)
            {
                return Err(Error::Invalid(
                    "each source needs a weight, and 0 if it is empty".into(),
                ));
            }
            let drawn_before =
                if *start == 0 { vec![0; sizes.len()] } else { mixture.draws(start - 1, *start) };
            let tree = Tree::new(
                &to_integers(weights)?,
                Key::new(Purpose::MixtureSplit, seed).with(*start),
            );
            mixture.phases.push(Phase { tree, drawn_before });
        }
        Ok(mixture)
    }

    /// How often each source has been drawn before an absolute position.
    pub fn draws_before(&self, position: u64) -> Vec<u64> {
        self.draws(position, position)
    }

    /// One epoch of the run.
    pub fn epoch(self: &Arc<Self>, epoch: u64, epoch_size: u64) -> Result<MixtureEpoch> {
        check_range("epoch_size", epoch_size, 1, MAX_LEN)?;
        check_range("epoch", epoch, 0, MAX_LEN / epoch_size - 1)?;
        Ok(MixtureEpoch {
            mixture: self.clone(),
            span: epoch * epoch_size..(epoch + 1) * epoch_size,
        })
    }

    /// The draws before `position`, as counted by the phase that holds `inside`.
    fn draws(&self, inside: u64, position: u64) -> Vec<u64> {
        let at = part_at(&self.phase_starts, inside);
        let counts = self.phases[at].tree.counts(position - self.phase_starts[at]);
        counts.iter().zip(&self.phases[at].drawn_before).map(|(now, before)| now + before).collect()
    }

    fn source_draws_before(&self, source: usize, position: u64) -> u64 {
        let at = part_at(&self.phase_starts, position);
        let phase = &self.phases[at];
        phase.drawn_before[source] + phase.tree.count(source, position - self.phase_starts[at])
    }

    fn source_size(&self, source: usize) -> u64 {
        self.offsets[source + 1] - self.offsets[source]
    }

    fn lap(&self, source: usize, lap: u64) -> Permutation {
        Permutation::keyed(self.source_size(source), self.lap_key.with(source as u64).with(lap))
    }

    /// Replaces absolute positions by what `read` makes of each source's draw numbers.
    fn route(&self, positions: &mut [u64], read: impl Fn(usize, &mut [u64])) {
        let find_phase = |position| {
            let at = part_at(&self.phase_starts, position);
            (at, self.phase_starts[at]..*self.phase_starts.get(at + 1).unwrap_or(&u64::MAX))
        };
        for_each_run(positions, find_phase, |at, out| {
            let phase = &self.phases[at];
            phase.tree.route(&mut out.to_vec(), |source, draws, slots| {
                draws.iter_mut().for_each(|draw| *draw += phase.drawn_before[source]);
                read(source, draws);
                draws.iter().zip(slots).for_each(|(&value, &slot)| out[slot as usize] = value);
            });
        });
    }

    /// Replaces absolute positions by indices.
    fn map(&self, positions: &mut [u64]) {
        self.route(positions, |source, draws| {
            let size = self.source_size(source);
            let find_lap = |draw| (draw / size, draw - draw % size..draw - draw % size + size);
            for_each_run(draws, find_lap, |lap, rows| self.lap(source, lap).map(rows));
            draws.iter_mut().for_each(|row| *row += self.offsets[source]);
        });
    }
}

/// The part of a [`Mixture`] that one epoch covers.
pub struct MixtureEpoch {
    mixture: Arc<Mixture>,
    span: Range<u64>,
}

impl MixtureEpoch {
    /// The position of a draw that lies in this epoch, by bisection.
    fn position_of_draw(&self, source: usize, draw: u64) -> u64 {
        let Range { mut start, mut end } = self.span;
        while end - start > 1 {
            let middle = start.midpoint(end);
            match self.mixture.source_draws_before(source, middle) <= draw {
                true => start = middle,
                false => end = middle,
            }
        }
        start - self.span.start
    }
}

impl Order for MixtureEpoch {
    fn size(&self) -> u64 {
        self.span.end - self.span.start
    }

    fn map(&self, positions: &mut [u64]) -> Result<()> {
        positions.iter_mut().for_each(|position| *position += self.span.start);
        self.mixture.map(positions);
        Ok(())
    }

    fn has_laps(&self) -> bool {
        true
    }

    fn map_laps(&self, positions: &mut [u64]) -> Result<()> {
        positions.iter_mut().for_each(|position| *position += self.span.start);
        self.mixture.route(positions, |source, draws| {
            let size = self.mixture.source_size(source);
            draws.iter_mut().for_each(|draw| *draw /= size);
        });
        Ok(())
    }

    fn positions_of(&self, index: u64, poll: Poll) -> Result<Vec<u64>> {
        let mixture = &*self.mixture;
        let source = part_at(&mixture.offsets, index);
        if source + 1 == mixture.offsets.len() {
            return Ok(Vec::new());
        }
        let (size, row) = (mixture.source_size(source), index - mixture.offsets[source]);
        let [first, end] =
            [self.span.start, self.span.end].map(|p| mixture.source_draws_before(source, p));
        let laps = first / size..end.div_ceil(size);
        let mut positions = reserve(laps.end - laps.start)?;
        for lap in laps {
            let draw = lap * size + mixture.lap(source, lap).inverse().at(row);
            if (first..end).contains(&draw) {
                positions.push(self.position_of_draw(source, draw));
            }
            poll()?;
        }
        Ok(positions)
    }

    /// Long enough that a thousand sources still get a vector's worth each.
    fn chunk_len(&self) -> usize {
        1 << 15
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn counts_stay_within_the_proven_bound(
            weights in prop::collection::vec((1.0..2.0, 0..24).prop_map(|(m, e)| m * 1.6f64.powi(e)), 1..40),
            (seed, position) in (any::<u64>(), 0..1u64 << 40),
        ) {
            let total: f64 = weights.iter().sum();
            let mixture = Mixture::new(&vec![9; weights.len()], &[(0, weights.clone())], seed).unwrap();
            for (draws, weight) in mixture.draws_before(position).into_iter().zip(weights) {
                prop_assert!((draws as f64 - position as f64 * weight / total).abs() < 3.37);
            }
        }
    }

    #[test]
    fn malformed_schedules_are_refused() {
        let flat = |start| (start, vec![1.0, 1.0]);
        for schedule in [vec![], vec![flat(1)], vec![flat(0), flat(0)], vec![(0, vec![1.0])]] {
            assert!(Mixture::new(&[3, 4], &schedule, 0).is_err());
        }
        assert!(Mixture::new(&[3, 0], &[flat(0)], 0).is_err());
    }
}
