//! From floating-point weights to integers, with no floating-point arithmetic.

use crate::error::reserve;
use crate::pieces::{in_pieces, poll_at};
use crate::{Error, Poll, Result};

/// Weights that are finite, not negative and not all zero.
pub(crate) struct Weights<'a> {
    values: &'a [f64],
    /// The largest one's exponent.
    top: u32,
    /// How many are not zero.
    pub positive: u64,
}

impl<'a> Weights<'a> {
    pub fn check(values: &'a [f64], poll: Poll) -> Result<Self> {
        let (mut positive, mut largest) = (0, 0);
        for (at, &weight) in values.iter().enumerate() {
            if !(0.0..=f64::MAX).contains(&weight) {
                return Err(Error::Invalid(format!(
                    "weights[{at}] must be finite and not negative, got {weight:?}"
                )));
            }
            positive += u64::from(weight > 0.0);
            largest = weight.abs().to_bits().max(largest);
            poll_at(at, poll)?;
        }
        if positive == 0 {
            let message = format!("weights must have a positive entry, got {} zeros", values.len());
            return Err(Error::Invalid(message));
        }
        Ok(Self { values, top: mantissa_and_exponent(f64::from_bits(largest)).1, positive })
    }

    /// Scales them by a power of two, to a total near 2**62. Positive ones stay positive.
    pub fn to_integers(&self, poll: Poll) -> Result<Vec<u64>> {
        let Self { values, top, .. } = *self;
        let align = |&weight: &f64| {
            let (mantissa, exponent) = mantissa_and_exponent(weight);
            (mantissa << 11).unbounded_shr(top - exponent)
        };
        let mut total = 0u128;
        in_pieces(values.len(), poll, |piece| {
            total += values[piece].iter().map(|weight| u128::from(align(weight))).sum::<u128>();
        })?;
        let excess_bits = (u128::BITS - total.leading_zeros()).saturating_sub(62);
        let scale = |weight: &f64| (align(weight) >> excess_bits).max(u64::from(*weight > 0.0));
        let mut integers = reserve(values.len() as u64)?;
        in_pieces(values.len(), poll, |piece| integers.extend(values[piece].iter().map(scale)))?;
        Ok(integers)
    }
}

/// Checks a short list of weights, and counts the positive ones.
pub(crate) fn count_positive(weights: &[f64]) -> Result<u64> {
    Ok(Weights::check(weights, &mut || Ok(()))?.positive)
}

/// [`Weights::to_integers`] for a short list.
pub(crate) fn to_integers(weights: &[f64]) -> Result<Vec<u64>> {
    Weights::check(weights, &mut || Ok(()))?.to_integers(&mut || Ok(()))
}

/// `(m, e)` such that the weight is exactly m x 2**(e - 1075).
pub(crate) fn mantissa_and_exponent(weight: f64) -> (u64, u32) {
    let bits = weight.abs().to_bits();
    let exponent = (bits >> 52) as u32;
    (bits & ((1 << 52) - 1) | u64::from(exponent > 0) << 52, exponent.max(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ratios_survive_at_every_scale() {
        let unit = 1 << 59;
        for scale in [1.0, 2f64.powi(1000), 2f64.powi(-1000)] {
            let integers = to_integers(&[scale, 3.0 * scale, 0.0, -0.0]).unwrap();
            assert_eq!(integers, [unit, 3 * unit, 0, 0]);
        }
        assert_eq!(to_integers(&[1.0, 5e-324]).unwrap(), [1 << 61, 1]);
        assert_eq!(to_integers(&[5e-324, 1e-323]).unwrap(), [1 << 11, 1 << 12]);
    }
}
