//! A shortcut to the powers that `weights_from_sizes` defines in 20-digit decimal arithmetic.
//!
//! A power is found to about 80 bits, with integers alone. If every value that the decimal
//! roundings could have moved it to is the same float, that is the answer. About one in 400 is not.
//!
//! Logarithms and exponentials are by Briggs's method: a number in [1, 2] is a product of distinct
//! factors 1 + 2**-i, and to multiply by one is a shift and an addition.

use std::sync::LazyLock;

/// Fraction bits of every fixed-point number here.
const POINT: u32 = 96;
const ONE: u128 = 1 << POINT;
/// What is left after this many factors is so small that ln(1 + x) = x to 80 bits.
const FACTORS: usize = 41;

/// ln(1 + 2**-i), by its series. The first, ln 2, is -ln(1 - 1/2).
static LOGS: LazyLock<[u128; FACTORS + 1]> = LazyLock::new(|| {
    std::array::from_fn(|i| {
        let term = |k: u32| (ONE.unbounded_shr(k * i.max(1) as u32) / u128::from(k)) as i128;
        (1..=POINT).map(|k| if i > 0 && k % 2 == 0 { -term(k) } else { term(k) }).sum::<i128>()
            as u128
    })
});

fn multiply(a: u128, b: u128) -> u128 {
    let halves = |x: u128| (x >> (POINT / 2), x & ((1 << (POINT / 2)) - 1));
    let ((a_high, a_low), (b_high, b_low)) = (halves(a), halves(b));
    a_high * b_high + ((a_high * b_low + a_low * b_high) >> (POINT / 2))
}

fn ln(n: u64, logs: &[u128]) -> u128 {
    let mut x = u128::from(n) << (POINT - n.ilog2());
    let mut log = logs[0] * u128::from(n.ilog2() + 1);
    for (i, factor) in logs.iter().enumerate().skip(1) {
        let fits = u128::from(x + (x >> i) <= 2 * ONE).wrapping_neg();
        (x, log) = (x + ((x >> i) & fits), log - (factor & fits));
    }
    log.saturating_sub(ONE - x / 2)
}

/// For `x` up to ln 2.
fn exp(mut x: u128, logs: &[u128]) -> u128 {
    let mut y = ONE;
    for (i, factor) in logs.iter().enumerate().skip(1) {
        let fits = u128::from(*factor <= x).wrapping_neg();
        (x, y) = (x - (factor & fits), y + ((y >> i) & fits));
    }
    y + multiply(y, x)
}

/// Each (size / largest size) ** exponent, or `None` where only the decimal arithmetic can tell.
///
/// The exponent has 96 fraction bits.
pub fn relative_powers(sizes: &[u64], exponent: u128) -> Vec<Option<f64>> {
    let logs = &*LOGS;
    let largest = ln(sizes.iter().copied().fold(1, u64::max), logs);
    let power = |&size: &u64| {
        if size == 0 || exponent >= ONE << 16 {
            return (size == 0).then_some(0.0);
        }
        let fall = multiply(largest.saturating_sub(ln(size, logs)), exponent);
        let halvings = fall / logs[0] + 1;
        let y = exp(halvings * logs[0] - fall, logs);
        // To round to 20 digits moves a number by less than 2**-64 of itself. The ratio's rounding
        // is magnified by the exponent, the result's is not, and one more is to spare.
        let doubt = multiply(y, 2 * ONE + exponent) >> 64;
        let (low, high) = ((y - doubt) as f64, (y + doubt) as f64);
        let scale = || f64::from_bits(u64::from(1023 - POINT - halvings as u32) << 52);
        (halvings < 900 && low == high).then(|| low * scale())
    };
    sizes.iter().map(power).collect()
}
