//! From floating-point weights to integers, with no floating-point arithmetic.

use crate::error::reserve;
use crate::{Error, Result};

/// Checks that weights are finite, not negative and not all zero, and counts the positive ones.
pub(crate) fn count_positive(weights: &[f64]) -> Result<u64> {
    let mut positive = 0;
    for (at, &weight) in weights.iter().enumerate() {
        if !(0.0..=f64::MAX).contains(&weight) {
            let message = format!("weights[{at}] must be finite and not negative, got {weight:?}");
            return Err(Error::Invalid(message));
        }
        positive += u64::from(weight > 0.0);
    }
    if positive == 0 {
        let message = format!("weights must have a positive entry, got {} zeros", weights.len());
        return Err(Error::Invalid(message));
    }
    Ok(positive)
}

/// `(m, e)` such that the weight is exactly m x 2**(e - 1075).
pub(crate) fn mantissa_and_exponent(weight: f64) -> (u64, u32) {
    let bits = weight.abs().to_bits();
    let exponent = (bits >> 52) as u32;
    (bits & ((1 << 52) - 1) | u64::from(exponent > 0) << 52, exponent.max(1))
}

/// Scales checked weights by a power of two, to a total near 2**62. Positive ones stay positive.
pub(crate) fn to_integers(weights: &[f64]) -> Result<Vec<u64>> {
    let largest = weights.iter().map(|weight| weight.abs().to_bits()).max().unwrap_or(0);
    let (_, top) = mantissa_and_exponent(f64::from_bits(largest));
    let align = |&weight: &f64| {
        let (mantissa, exponent) = mantissa_and_exponent(weight);
        (mantissa << 11).unbounded_shr(top - exponent)
    };
    let total: u128 = weights.iter().map(|weight| u128::from(align(weight))).sum();
    let excess_bits = (u128::BITS - total.leading_zeros()).saturating_sub(62);
    let mut integers = reserve(weights.len() as u64)?;
    integers.extend(weights.iter().map(|w| (align(w) >> excess_bits).max(u64::from(*w > 0.0))));
    Ok(integers)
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
