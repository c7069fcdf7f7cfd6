//! Balanced steps: ranks share out an update's rows by their costs, with no communication.
//!
//! Neighbouring ranks form a *pool*, whose rows are those that a plain deal would give them. Each
//! of its ranks sorts those alike, so a rank's work does not grow with the job. `docs/orders.md` is
//! the specification.

use std::ops::Range;

use crate::Result;
use crate::error::check_range;

/// Larger pools gain 3% more at 128K tokens, and each rank must find the costs of all its pool.
const MOST_RANKS: u64 = 16;
/// A pool is sorted with no pause for Ctrl-C.
pub const MAX_BALANCED: u64 = 1 << 24;

/// Some ranks' rows in one update.
#[derive(Debug)]
pub struct Pool {
    pub ranks: Range<u64>,
    update: Range<u64>,
    replicas: u64,
    batch_size: u64,
}

impl Pool {
    /// The one that holds a rank. The job must divide the update's positions.
    pub(crate) fn new(
        update: Range<u64>,
        replicas: u64,
        rank: u64,
        batch_size: u64,
    ) -> Result<Self> {
        check_range("a balanced update's samples", update.end - update.start, 1, MAX_BALANCED)?;
        check_range("rank", rank, 0, replicas - 1)?;
        let pools = replicas.div_ceil(MOST_RANKS);
        let first_of = |pool: u64| (pool * replicas).div_ceil(pools);
        let own = rank * pools / replicas;
        Ok(Self { ranks: first_of(own)..first_of(own + 1), update, replicas, batch_size })
    }

    /// They ascend.
    pub fn positions(&self) -> Vec<u64> {
        let Self { ranks, batch_size, .. } = self;
        let steps = self.update.clone().step_by((self.replicas * batch_size) as usize);
        steps.flat_map(|at| at + ranks.start * batch_size..at + ranks.end * batch_size).collect()
    }

    /// Given each position's cost: their numbers, rank after rank and then batch after batch.
    pub fn deal(&self, costs: &[f64]) -> Result<Vec<u64>> {
        let (ranks, each) = (self.ranks.end - self.ranks.start, self.rows_a_rank());
        check_range("the number of costs", costs.len() as u64, ranks * each, ranks * each)?;
        // A cost that is not known counts as the highest, and both zeros as one.
        let cost = |&slot: &u64| match costs[slot as usize] {
            cost if cost.is_nan() => f64::INFINITY,
            cost => cost + 0.0,
        };
        let mut dearest_first: Vec<u64> = (0..ranks * each).collect();
        dearest_first.sort_by(|one, other| cost(other).total_cmp(&cost(one)));
        let mut dealt = vec![0; dearest_first.len()];
        for (round, slots) in (0..).zip(dearest_first.chunks(ranks as usize)) {
            for (turn, &slot) in (0..).zip(slots) {
                let rank = if round % 2 == 0 { turn } else { ranks - 1 - turn };
                dealt[(rank * each + round) as usize] = slot;
            }
        }
        dealt.chunks_mut(self.batch_size as usize).for_each(<[u64]>::sort_unstable);
        Ok(dealt)
    }

    fn rows_a_rank(&self) -> u64 {
        (self.update.end - self.update.start) / self.replicas
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_step_takes_a_band_and_ranks_take_turns_back_and_forth() {
        let pool = Pool::new(100..108, 2, 1, 2).unwrap();
        let costs = [1.0, 8.0, 3.0, f64::NAN, -0.0, 0.0, 7.0, 2.0];
        assert_eq!(pool.deal(&costs).unwrap(), [2, 3, 5, 7, 1, 6, 0, 4]);
        assert!(pool.deal(&costs[1..]).is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded_cases())]

        #[test]
        fn the_pools_deal_each_position_once(
            (replicas, batch_size, steps) in (1..70u64, 1..4u64, 1..4u64),
            seed in any::<u64>(),
        ) {
            let (update, each) = (7..7 + replicas * batch_size * steps, batch_size * steps);
            let mut all = Vec::new();
            for rank in 0..replicas {
                let pool = Pool::new(update.clone(), replicas, rank, batch_size)?;
                let size = pool.ranks.end - pool.ranks.start;
                prop_assert!(pool.ranks.contains(&rank));
                prop_assert!((replicas.min(MOST_RANKS / 2)..=MOST_RANKS).contains(&size));
                let positions = pool.positions();
                let costs: Vec<_> =
                    positions.iter().map(|&at| (crate::digest([seed, at]) % 9) as f64).collect();
                let dealt = pool.deal(&costs)?;
                let own = &dealt[((rank - pool.ranks.start) * each) as usize..][..each as usize];
                all.extend(own.iter().map(|&slot| positions[slot as usize]));
            }
            all.sort_unstable();
            prop_assert_eq!(all, update.collect::<Vec<_>>());
        }
    }
}
