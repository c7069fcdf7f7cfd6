//! Weighted draws without replacement, by an exponential race (Efraimidis and Spirakis).
//!
//! Sample i finishes at an exponential time divided by its weight, and the first finishers are the
//! draws. Times are compared as fixed-point logarithms, so no platform's `log` decides an order.
//! An epoch costs O(N) time and O(draws) memory.

use crate::error::reserve;
use crate::key::{Key, Purpose};
use crate::order::scan_for;
use crate::pieces::{in_pieces, poll_at, select_least, sort};
use crate::weights::{Weights, mantissa_and_exponent};
use crate::{Error, Order, Poll, Result};

const FRACTION_BITS: u32 = 56;

/// log2(1 + i / 1024), found a bit at a time by squaring.
static LOG2_TABLE: [u64; 1025] = {
    let mut table = [1 << FRACTION_BITS; 1025];
    let mut i = 0;
    while i < 1024 {
        let (mut x, mut log, mut bits) = ((1024 + i as u128) << 53, 0, 0);
        while bits < FRACTION_BITS {
            x = (x * x) >> 63;
            let bit = x >> 64;
            (x, log, bits) = (x >> bit, log << 1 | bit as u64, bits + 1);
        }
        table[i] = log;
        i += 1;
    }
    table
};

/// log2 of a positive integer, interpolated: within 2**-22 of the true value.
fn log2(x: u64) -> u64 {
    let normal = x << x.leading_zeros();
    let (row, between) = ((normal >> 53) as usize & 1023, normal << 11);
    let rise = Key(between).below(LOG2_TABLE[row + 1] - LOG2_TABLE[row]);
    (u64::from(x.ilog2()) << FRACTION_BITS) + LOG2_TABLE[row] + rise
}

/// log2 of the finishing time, give or take a constant, with 48 fraction bits.
fn finishing_time(weight: f64, luck: Key) -> i64 {
    let wait = (64 << FRACTION_BITS) - log2(luck.0 | 1);
    let (mantissa, exponent) = mantissa_and_exponent(weight);
    (log2(wait) >> 8) as i64 - (log2(mantissa) >> 8) as i64 - (i64::from(exponent) << 48)
}

/// One epoch's draws, in the order in which they finished.
pub struct Race {
    winners: Vec<u64>,
}

impl Race {
    /// Checks that `weights` can give `draws` distinct samples.
    pub fn check(weights: &[f64], draws: u64, poll: Poll) -> Result<()> {
        let positive = Weights::check(weights, poll)?.positive;
        if draws > positive {
            return Err(Error::Invalid(format!(
                "epoch_size {draws} is more than the {positive} non-zero weights, \
                 and replacement=False draws each once at most"
            )));
        }
        Ok(())
    }

    pub fn new(weights: &[f64], draws: u64, seed: u64, epoch: u64, poll: Poll) -> Result<Self> {
        Self::check(weights, draws, poll)?;
        let key = Key::new(Purpose::Race, seed).with(epoch);
        let (keep, room) = (draws as usize, (2 * draws + 1024).min(weights.len() as u64 + 1));
        let mut leaders: Vec<(i64, u64)> = reserve(room)?;
        let mut cutoff = i64::MAX;
        for (index, &weight) in (0..).zip(weights) {
            let time =
                if weight > 0.0 { finishing_time(weight, key.with(index)) } else { i64::MAX };
            if time < cutoff {
                leaders.push((time, index));
                if leaders.len() as u64 == room {
                    select_least(&mut leaders, keep, poll)?;
                    cutoff = leaders[keep].0;
                    leaders.truncate(keep);
                }
            }
            poll_at(index as usize, poll)?;
        }
        select_least(&mut leaders, keep, poll)?;
        sort(&mut leaders[..keep], poll)?;
        let mut winners = reserve(draws)?;
        in_pieces(keep, poll, |piece| {
            winners.extend(leaders[piece].iter().map(|leader| leader.1))
        })?;
        Ok(Self { winners })
    }
}

impl Order for Race {
    fn size(&self) -> u64 {
        self.winners.len() as u64
    }

    fn map(&self, positions: &mut [u64]) -> Result<()> {
        positions.iter_mut().for_each(|value| *value = self.winners[*value as usize]);
        Ok(())
    }

    fn positions_of(&self, index: u64, poll: Poll) -> Result<Vec<u64>> {
        scan_for(self, index, poll)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_logarithm_is_accurate() {
        for word in 0..100_000 {
            let x = (Key(0).with(word).0 >> (word % 64)).max(1);
            let error = log2(x) as f64 / 2f64.powi(56) - (x as f64).log2();
            assert!(error.abs() < 2f64.powi(-22), "log2({x}) is off by {error}");
        }
        assert!(log2(u64::MAX) < 64 << FRACTION_BITS);
    }

    #[test]
    fn a_short_race_is_the_start_of_a_long_one() {
        let weights: Vec<f64> = (0..5_000_000).map(|at| f64::from(at % 70)).collect();
        let winners = |draws| Race::new(&weights, draws, 1, 2, &mut || Ok(())).unwrap().winners;
        assert_eq!(winners(1000), winners(4_900_000)[..1000]);
    }
}
