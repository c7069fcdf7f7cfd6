//! A search among rising values in few probes, since a probe may cost a request.

use std::num::NonZeroI32;
use std::sync::atomic::{AtomicI32, Ordering};

use crate::Result;

/// After these, every other probe bisects.
const FREE_PROBES: u32 = 16;

/// The last place whose value is at most `target`, and that value. Place 0 has the value 0, and
/// place `len` has `total`, which is above `target`. `hint` is where to probe first.
///
/// It takes O(log log len) probes if the values rise about evenly, and O(log len) at worst.
#[inline(always)]
pub(super) fn last_at_most(
    target: u64,
    (len, total): (u64, u64),
    mut hint: Option<u64>,
    mut value_at: impl FnMut(u64) -> Result<u64>,
) -> Result<(u64, u64)> {
    let (mut low, mut high) = ((0, 0), (len, total));
    let (mut older, mut newer) = (high, low);
    let mut probes = 0;
    while high.0 - low.0 > 1 {
        // The secant through the last two probes. Its rounding decides only the speed.
        let (from, to) = if older.1 == newer.1 { (low, high) } else { (older, newer) };
        let slope = (to.0 as f64 - from.0 as f64) / (to.1 as f64 - from.1 as f64);
        let guess = newer.0 as f64 + (target as f64 - newer.1 as f64) * slope;
        let bisect = !guess.is_finite() || (probes >= FREE_PROBES && probes % 2 == 0);
        let place = if bisect { low.0.midpoint(high.0) } else { guess as u64 };
        let place = hint.take().unwrap_or(place).clamp(low.0 + 1, high.0 - 1);
        (older, newer) = (newer, (place, value_at(place)?));
        *(if newer.1 <= target { &mut low } else { &mut high }) = newer;
        probes += 1;
    }
    Ok(low)
}

/// What earlier searches have shown of how unevenly the values rise. It decides only the speed.
pub(super) struct Hints {
    places_a_value: f64,
    /// For each stretch of values, how far the latest answer lay from an even rise's.
    errors: Box<[AtomicI32]>,
    stretch_bits: u32,
}

impl Hints {
    pub fn new(len: u64, total: u64) -> Self {
        const PLACES_A_STRETCH: u64 = 8;
        const MOST_STRETCHES: u64 = 4096;
        let stretches = (len / PLACES_A_STRETCH).clamp(1, MOST_STRETCHES);
        let stretch_bits = (total / stretches).max(1).ilog2();
        let errors = (0..=total >> stretch_bits).map(|_| AtomicI32::new(0)).collect();
        Self { places_a_value: len as f64 / total as f64, errors, stretch_bits }
    }

    fn at(&self, value: u64) -> (u64, &AtomicI32) {
        let even = (value as f64 * self.places_a_value) as u64;
        (even, &self.errors[(value >> self.stretch_bits) as usize])
    }

    pub fn guess(&self, value: u64) -> u64 {
        let (even, error) = self.at(value);
        even.saturating_add_signed(error.load(Ordering::Relaxed).into())
    }

    /// A guess from an answer nearby, if there has been one.
    pub fn near(&self, value: u64) -> Option<u64> {
        const REACH: usize = 64;
        let (even, own) = (self.at(value).0, (value >> self.stretch_bits) as usize);
        let nearest_first = (0..=REACH).flat_map(|step| [own + step, own.wrapping_sub(step)]);
        let mut errors = nearest_first.filter_map(|stretch| self.errors.get(stretch));
        let error = errors.find_map(|error| NonZeroI32::new(error.load(Ordering::Relaxed)))?;
        Some(even.saturating_add_signed(error.get().into()))
    }

    pub fn learn(&self, value: u64, place: u64) {
        let (even, error) = self.at(value);
        error.store(place.wrapping_sub(even) as i32, Ordering::Relaxed);
    }
}
