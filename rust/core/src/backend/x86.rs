//! AVX2 and AVX-512. A value of either type proves that this CPU has the features.

use std::arch::is_x86_feature_detected as has;
use std::arch::x86_64::*;

use bytemuck::{cast, cast_slice, pod_read_unaligned};

use super::lanes::{Kernel, Lanes, binary};

/// Within each 128 bits, copies the odd lanes over the even ones.
const ODD_TO_EVEN: i32 = 0b11_11_01_01;
/// Within each 128 bits, takes the even lanes of one vector and then of another.
const EVENS: i32 = 0b10_00_10_00;

#[inline(always)]
fn load<V: bytemuck::Pod>(values: &[u64]) -> [V; 2] {
    pod_read_unaligned(cast_slice(values))
}

#[inline(always)]
fn store<V: bytemuck::Pod>(vectors: [V; 2], values: &mut [u64]) {
    values.copy_from_slice(cast_slice(&vectors));
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        (has!("avx2") && has!("popcnt")).then_some(Self(()))
    }

    pub fn run(self, kernel: impl Kernel) {
        #[target_feature(enable = "avx2")]
        fn compiled(isa: Avx2, kernel: impl Kernel) {
            kernel.run::<8, _>(isa);
        }
        // SAFETY: `self` came from `detect`.
        unsafe { compiled(self, kernel) }
    }
}

impl Lanes for Avx2 {
    type Vector = __m256i;
    const WIDTH: usize = 8;

    binary! {
        add = _mm256_add_epi32;
        sub = _mm256_sub_epi32;
        mul = _mm256_mullo_epi32;
        and = _mm256_and_si256;
        xor = _mm256_xor_si256;
        min = _mm256_min_epu32;
        max = _mm256_max_epu32;
    }

    #[inline(always)]
    fn splat(self, value: u32) -> __m256i {
        cast([value; Self::WIDTH])
    }

    #[inline(always)]
    fn shift_right(self, a: __m256i, bits: u32) -> __m256i {
        // SAFETY: `self` came from `detect`.
        unsafe { _mm256_srlv_epi32(a, self.splat(bits)) }
    }

    #[inline(always)]
    fn scale(self, a: __m256i, factor: u32) -> __m256i {
        // SAFETY: `self` came from `detect`.
        unsafe {
            let even = _mm256_mul_epu32(a, self.splat(factor));
            let odd = _mm256_mul_epu32(_mm256_shuffle_epi32::<ODD_TO_EVEN>(a), self.splat(factor));
            _mm256_blend_epi32::<0xAA>(_mm256_shuffle_epi32::<ODD_TO_EVEN>(even), odd)
        }
    }

    #[inline(always)]
    fn contains(self, a: __m256i, value: u32) -> bool {
        // SAFETY: `self` came from `detect`.
        unsafe { _mm256_movemask_epi8(_mm256_cmpeq_epi32(a, self.splat(value))) != 0 }
    }

    #[inline(always)]
    fn split(self, values: &[u64], bits: u32) -> (__m256i, __m256i) {
        let ([a, b], bits) = (load(values), cast([u64::from(bits); 4]));
        // SAFETY: `self` came from `detect`.
        unsafe {
            let (high_a, high_b) = (_mm256_srlv_epi64(a, bits), _mm256_srlv_epi64(b, bits));
            let low = _mm256_shuffle_ps::<EVENS>(cast(a), cast(b));
            (cast(low), cast(_mm256_shuffle_ps::<EVENS>(cast(high_a), cast(high_b))))
        }
    }

    #[inline(always)]
    fn join(self, low: __m256i, high: __m256i, bits: u32, values: &mut [u64]) {
        // SAFETY: `self` came from `detect`.
        unsafe {
            // A shift by 32 gives zero here.
            let bottom = self.xor(low, _mm256_sllv_epi32(high, self.splat(bits)));
            let top = self.shift_right(high, 32 - bits);
            store([_mm256_unpacklo_epi32(bottom, top), _mm256_unpackhi_epi32(bottom, top)], values);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Avx512(Avx2);

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let is_found = has!("avx512f") && has!("avx512dq") && has!("avx512vl");
        Avx2::detect().filter(|_| is_found).map(Self)
    }

    pub fn avx2(self) -> Avx2 {
        self.0
    }

    pub fn run(self, kernel: impl Kernel) {
        #[target_feature(enable = "avx512f,avx512dq,avx512vl")]
        fn compiled(isa: Avx512, kernel: impl Kernel) {
            kernel.run::<8, _>(isa);
        }
        // SAFETY: `self` came from `detect`.
        unsafe { compiled(self, kernel) }
    }
}

impl Lanes for Avx512 {
    type Vector = __m512i;
    const WIDTH: usize = 16;

    binary! {
        add = _mm512_add_epi32;
        sub = _mm512_sub_epi32;
        mul = _mm512_mullo_epi32;
        and = _mm512_and_si512;
        xor = _mm512_xor_si512;
        min = _mm512_min_epu32;
        max = _mm512_max_epu32;
    }

    #[inline(always)]
    fn splat(self, value: u32) -> __m512i {
        cast([value; Self::WIDTH])
    }

    #[inline(always)]
    fn shift_right(self, a: __m512i, bits: u32) -> __m512i {
        // SAFETY: `self` came from `detect`.
        unsafe { _mm512_srlv_epi32(a, self.splat(bits)) }
    }

    #[inline(always)]
    fn scale(self, a: __m512i, factor: u32) -> __m512i {
        // SAFETY: `self` came from `detect`.
        unsafe {
            let even = _mm512_mul_epu32(a, self.splat(factor));
            let odd = _mm512_mul_epu32(_mm512_shuffle_epi32::<ODD_TO_EVEN>(a), self.splat(factor));
            _mm512_mask_shuffle_epi32::<ODD_TO_EVEN>(odd, 0x5555, even)
        }
    }

    #[inline(always)]
    fn contains(self, a: __m512i, value: u32) -> bool {
        // SAFETY: `self` came from `detect`.
        unsafe { _mm512_cmpeq_epi32_mask(a, self.splat(value)) != 0 }
    }

    #[inline(always)]
    fn split(self, values: &[u64], bits: u32) -> (__m512i, __m512i) {
        let ([a, b], bits) = (load(values), cast([u64::from(bits); 8]));
        // SAFETY: `self` came from `detect`.
        unsafe {
            let (high_a, high_b) = (_mm512_srlv_epi64(a, bits), _mm512_srlv_epi64(b, bits));
            let low = _mm512_shuffle_ps::<EVENS>(cast(a), cast(b));
            (cast(low), cast(_mm512_shuffle_ps::<EVENS>(cast(high_a), cast(high_b))))
        }
    }

    #[inline(always)]
    fn join(self, low: __m512i, high: __m512i, bits: u32, values: &mut [u64]) {
        // SAFETY: `self` came from `detect`.
        unsafe {
            // A shift by 32 gives zero here.
            let bottom = self.xor(low, _mm512_sllv_epi32(high, self.splat(bits)));
            let top = self.shift_right(high, 32 - bits);
            store([_mm512_unpacklo_epi32(bottom, top), _mm512_unpackhi_epi32(bottom, top)], values);
        }
    }
}
