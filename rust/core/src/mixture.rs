//! A weighted blend of sources, each read in laps. Memory is O(sources x phases).

mod route;
mod split;
mod tree;

use std::ops::Range;
use std::sync::Arc;

use self::tree::Tree;
use crate::error::{MAX_LEN, check_bound, check_range, reserve};
use crate::key::{Key, Purpose};
use crate::order::{for_each_run, range_at};
use crate::weights::{count_positive, to_integers};
use crate::{Error, Laps, Order, Poll, Result};

pub struct Source {
    /// Where its rows lie in the dataset.
    pub indices: Range<u64>,
    pub laps: Box<dyn Laps>,
}

impl Source {
    /// Gives `visit` each lap that `draws` touch, and those draws as positions in it.
    fn for_each_lap(
        &self,
        draws: &mut [u64],
        visit: impl FnMut(u64, &mut [u64]) -> Result<()>,
    ) -> Result<()> {
        let len = self.laps.lap_len();
        let find_lap = |draw| (draw / len, draw - draw % len..draw - draw % len + len);
        for_each_run(draws, find_lap, visit)
    }
}

/// A stretch of the run with fixed weights.
struct Phase {
    tree: Tree,
    drawn_before: Vec<u64>,
}

/// The whole run: one stream over absolute positions, which epochs cut into equal parts.
pub struct Mixture {
    sources: Vec<Source>,
    phase_starts: Vec<u64>,
    phases: Vec<Phase>,
}

impl Mixture {
    /// `schedule` lists (absolute position, weights), ascending from position 0.
    pub fn new(sources: Vec<Source>, schedule: &[(u64, Vec<f64>)], seed: u64) -> Result<Self> {
        let phase_starts: Vec<u64> = schedule.iter().map(|(start, _)| *start).collect();
        if phase_starts.first() != Some(&0)
            || !phase_starts.is_sorted_by(|a, b| a < b && *b <= MAX_LEN)
        {
            let message = format!("a schedule must ascend from position 0, got {phase_starts:?}");
            return Err(Error::Invalid(message));
        }
        for Source { indices, laps } in &sources {
            check_range("a source's end", indices.end, indices.start, MAX_LEN)?;
            check_range("a source's lap", laps.lap_len(), 0, MAX_LEN)?;
        }
        let count = sources.len();
        let mut mixture = Self { sources, phase_starts, phases: Vec::new() };
        for (start, weights) in schedule {
            count_positive(weights)?;
            let lap_lens = mixture.sources.iter().map(|source| source.laps.lap_len());
            if weights.len() != count || lap_lens.zip(weights).any(|(n, &w)| n == 0 && w > 0.0) {
                return Err(Error::Invalid(
                    "each source needs a weight, and 0 if it is empty".into(),
                ));
            }
            let drawn_before =
                if *start == 0 { vec![0; count] } else { mixture.draws(start - 1, *start) };
            let tree = Tree::new(
                &to_integers(weights)?,
                Key::new(Purpose::MixtureSplit, seed).with(*start),
            );
            mixture.phases.push(Phase { tree, drawn_before });
        }
        Ok(mixture)
    }

    /// The absolute position of one source's draw, by bisection of a `span` that holds it.
    pub fn position_of_draw(&self, source: usize, draw: u64, span: Range<u64>) -> Result<u64> {
        check_bound("source", source as u64, self.sources.len() as u64)?;
        let Range { mut start, mut end } = span;
        while end.saturating_sub(start) > 1 {
            let middle = start.midpoint(end);
            match self.source_draws_before(source, middle) <= draw {
                true => start = middle,
                false => end = middle,
            }
        }
        Ok(start)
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
        let at = range_at(&self.phase_starts, inside);
        let counts = self.phases[at].tree.counts(position - self.phase_starts[at]);
        counts.iter().zip(&self.phases[at].drawn_before).map(|(now, before)| now + before).collect()
    }

    fn source_draws_before(&self, source: usize, position: u64) -> u64 {
        let at = range_at(&self.phase_starts, position);
        let phase = &self.phases[at];
        phase.drawn_before[source] + phase.tree.count(source, position - self.phase_starts[at])
    }
}

/// The part of a [`Mixture`] that one epoch covers.
pub struct MixtureEpoch {
    mixture: Arc<Mixture>,
    span: Range<u64>,
}

impl MixtureEpoch {
    /// Replaces positions by what `read` makes of each source's draw numbers.
    fn route(
        &self,
        positions: &mut [u64],
        read: impl Fn(&Source, &mut [u64]) -> Result<()>,
    ) -> Result<()> {
        let Mixture { sources, phase_starts, phases } = &*self.mixture;
        let find_phase = |position| {
            let at = range_at(phase_starts, position);
            (&phases[at], phase_starts[at]..*phase_starts.get(at + 1).unwrap_or(&MAX_LEN))
        };
        positions.iter_mut().for_each(|position| *position += self.span.start);
        for_each_run(positions, find_phase, |phase, positions| {
            route::route(&phase.tree, positions, |source, draws| {
                let drawn_before = phase.drawn_before[source];
                draws.iter_mut().for_each(|draw| *draw += drawn_before);
                read(&sources[source], draws)
            })
        })
    }
}

impl Order for MixtureEpoch {
    fn size(&self) -> u64 {
        self.span.end - self.span.start
    }

    fn map(&self, positions: &mut [u64]) -> Result<()> {
        self.route(positions, |source, draws| {
            source.for_each_lap(draws, |lap, positions| {
                let order = source.laps.order(lap)?;
                positions.chunks_mut(order.chunk_len()).try_for_each(|chunk| order.map(chunk))
            })?;
            let first_index = source.indices.start;
            draws.iter_mut().for_each(|row| *row += first_index);
            Ok(())
        })
    }

    fn has_laps(&self) -> bool {
        true
    }

    fn map_laps(&self, positions: &mut [u64]) -> Result<()> {
        self.route(positions, |source, draws| {
            source.for_each_lap(draws, |lap, positions| source.laps.map_laps(lap, positions))
        })
    }

    fn positions_of(&self, index: u64, poll: Poll) -> Result<Vec<u64>> {
        let (mixture, span) = (&*self.mixture, &self.span);
        let mut sources = mixture.sources.iter().enumerate();
        let Some((id, source)) = sources.find(|(_, source)| source.indices.contains(&index)) else {
            return Ok(Vec::new());
        };
        let [first, end] = [span.start, span.end].map(|at| mixture.source_draws_before(id, at));
        if first == end {
            return Ok(Vec::new());
        }
        let (len, row) = (source.laps.lap_len(), index - source.indices.start);
        let laps = first / len..end.div_ceil(len);
        let mut positions = reserve(laps.end - laps.start)?;
        for lap in laps {
            let found = source.laps.order(lap)?.positions_of(row, poll)?;
            let total = (positions.len() + found.len()) as u64;
            positions.try_reserve(found.len()).map_err(|_| Error::OutOfMemory(total))?;
            for draw in found.into_iter().map(|position| lap * len + position) {
                if (first..end).contains(&draw) {
                    positions.push(mixture.position_of_draw(id, draw, span.clone())? - span.start);
                }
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
    use crate::ShuffledLaps;

    fn shuffled(sizes: &[u64]) -> Vec<Source> {
        let source = |(id, &size): (u64, &u64)| Source {
            indices: id << 32..(id << 32) + size,
            laps: Box::new(ShuffledLaps::new(size, 0, id)),
        };
        (0..).zip(sizes).map(source).collect()
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn counts_stay_within_the_proven_bound(
            weights in prop::collection::vec((1.0..2.0, 0..24).prop_map(|(m, e)| m * 1.6f64.powi(e)), 1..40),
            (seed, position) in (any::<u64>(), 0..1u64 << 40),
        ) {
            let total: f64 = weights.iter().sum();
            let mixture = Mixture::new(shuffled(&vec![9; weights.len()]), &[(0, weights.clone())], seed).unwrap();
            for (draws, weight) in mixture.draws_before(position).into_iter().zip(weights) {
                prop_assert!((draws as f64 - position as f64 * weight / total).abs() < 3.37);
            }
        }

        #[test]
        fn runs_give_what_single_positions_give(
            weights in prop::collection::vec(0.001..1.0, 1..12),
            runs in prop::collection::vec((0..1u64 << 62, 0..62u32, 0..120u64), 0..4),
        ) {
            let schedule = [(0, weights.clone()), (50, weights.iter().rev().copied().collect())];
            let mixture = Mixture::new(shuffled(&vec![37; weights.len()]), &schedule, 0).unwrap();
            let order = Arc::new(mixture).epoch(0, MAX_LEN).unwrap();
            let run = |&(start, shift, len): &(u64, u32, u64)| start >> shift..(start >> shift) + len;
            let mut together: Vec<u64> = runs.iter().flat_map(run).collect();
            let mut singly = together.clone();
            order.map(&mut together).unwrap();
            singly.chunks_mut(1).for_each(|position| order.map(position).unwrap());
            prop_assert_eq!(together, singly);
        }
    }

    #[test]
    fn malformed_schedules_are_refused() {
        let flat = |start| (start, vec![1.0, 1.0]);
        for schedule in [vec![], vec![flat(1)], vec![flat(0), flat(0)], vec![(0, vec![1.0])]] {
            assert!(Mixture::new(shuffled(&[3, 4]), &schedule, 0).is_err());
        }
        assert!(Mixture::new(shuffled(&[3, 0]), &[flat(0)], 0).is_err());
    }
}
