//! The vector operations that the shuffle needs.

/// A vector of `WIDTH` unsigned 32-bit lanes. Arithmetic wraps.
pub(crate) trait Lanes: Copy {
    type Vector: Copy;
    const WIDTH: usize;

    fn splat(self, value: u32) -> Self::Vector;
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn and(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn xor(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `bits` must be below 32.
    fn shift_right(self, a: Self::Vector, bits: u32) -> Self::Vector;
    /// The high half of each lane's product with `factor`.
    fn scale(self, a: Self::Vector, factor: u32) -> Self::Vector;
    fn contains(self, a: Self::Vector, value: u32) -> bool;

    /// Of `WIDTH` values, the lowest 32 bits and the 32 from bit `bits` up. Lanes may be in any
    /// order, which [`Lanes::join`] undoes.
    fn split(self, values: &[u64], bits: u32) -> (Self::Vector, Self::Vector);
    /// Writes `high << bits | low` to `WIDTH` values.
    fn join(self, low: Self::Vector, high: Self::Vector, bits: u32, values: &mut [u64]);
}

/// One lane. The compiler vectorises arrays of these for the target's baseline, such as NEON.
#[derive(Clone, Copy)]
pub(crate) struct Plain;

/// Implements operations on two vectors, each by one function.
macro_rules! binary {
    ($($name:ident = $function:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
            // SAFETY: `self` proves that the CPU has these instructions; none touches memory.
            #[allow(unused_unsafe)]
            unsafe { $function(a, b) }
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
pub(super) use binary;

/// Work whose inner loops vectorise.
pub(crate) trait Kernel {
    /// `N` is how many vectors to keep in flight, to hide the latency of a chain of multiplies.
    ///
    /// Implementations must be `#[inline(always)]` to inherit the caller's target features.
    fn run<const N: usize, L: Lanes>(self, lanes: L);
}

impl Lanes for Plain {
    type Vector = u32;
    const WIDTH: usize = 1;

    binary! {
        add = u32::wrapping_add;
        sub = u32::wrapping_sub;
        mul = u32::wrapping_mul;
        and = std::ops::BitAnd::bitand;
        xor = std::ops::BitXor::bitxor;
        min = Ord::min;
        max = Ord::max;
    }

    #[inline(always)]
    fn splat(self, value: u32) -> u32 {
        value
    }

    #[inline(always)]
    fn shift_right(self, a: u32, bits: u32) -> u32 {
        a >> bits
    }

    #[inline(always)]
    fn scale(self, a: u32, factor: u32) -> u32 {
        ((u64::from(a) * u64::from(factor)) >> 32) as u32
    }

    #[inline(always)]
    fn contains(self, a: u32, value: u32) -> bool {
        a == value
    }

    #[inline(always)]
    fn split(self, values: &[u64], bits: u32) -> (u32, u32) {
        (values[0] as u32, (values[0] >> bits) as u32)
    }

    #[inline(always)]
    fn join(self, low: u32, high: u32, bits: u32, values: &mut [u64]) {
        values[0] = u64::from(high) << bits | u64::from(low);
    }
}
