//! AVX2 and AVX-512. A value of either type proves that this CPU has the features.

use std::arch::is_x86_feature_detected as has;
use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Kernel, Lanes};

/// Within each 128 bits, copies the odd lanes over the even ones.
const ODD_TO_EVEN: i32 = 0b11_11_01_01;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        has!("avx2").then_some(Self(()))
    }

    pub fn run(self, kernel: impl Kernel) {
        #[target_feature(enable = "avx2")]
        fn compiled(isa: Avx2, kernel: impl Kernel) {
            kernel.run(isa);
        }
        // SAFETY: `self` came from `detect`.
        unsafe { compiled(self, kernel) }
    }
}

impl Lanes<64> for Avx2 {
    #[inline(always)]
    fn scale(self, lanes: &mut [u32; 64], factor: u32) {
        for vector in lanes.as_chunks_mut::<8>().0 {
            // SAFETY: `self` came from `detect`, and no intrinsic here touches memory.
            *vector = cast(unsafe {
                let (x, factor) = (cast(*vector), _mm256_set1_epi32(factor as i32));
                let even = _mm256_mul_epu32(x, factor);
                let odd = _mm256_mul_epu32(_mm256_shuffle_epi32::<ODD_TO_EVEN>(x), factor);
                _mm256_blend_epi32::<0xAA>(_mm256_shuffle_epi32::<ODD_TO_EVEN>(even), odd)
            });
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        (has!("avx512f") && has!("avx512dq") && has!("avx512vl")).then_some(Self(()))
    }

    pub fn run(self, kernel: impl Kernel) {
        #[target_feature(enable = "avx512f,avx512dq,avx512vl")]
        fn compiled(isa: Avx512, kernel: impl Kernel) {
            kernel.run(isa);
        }
        // SAFETY: `self` came from `detect`.
        unsafe { compiled(self, kernel) }
    }
}

impl Lanes<128> for Avx512 {
    #[inline(always)]
    fn scale(self, lanes: &mut [u32; 128], factor: u32) {
        for vector in lanes.as_chunks_mut::<16>().0 {
            // SAFETY: `self` came from `detect`, and no intrinsic here touches memory.
            *vector = cast(unsafe {
                let (x, factor) = (cast(*vector), _mm512_set1_epi32(factor as i32));
                let even = _mm512_mul_epu32(x, factor);
                let odd = _mm512_mul_epu32(_mm512_shuffle_epi32::<ODD_TO_EVEN>(x), factor);
                _mm512_mask_shuffle_epi32::<ODD_TO_EVEN>(odd, 0x5555, even)
            });
        }
    }
}
