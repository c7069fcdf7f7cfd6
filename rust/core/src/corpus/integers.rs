//! Arrays of little-endian integers at any alignment: Megatron's index files are not padded.

use bytes::Bytes;

use crate::{Error, Result};

pub struct Integers {
    bytes: Bytes,
    width: usize,
    signed: bool,
    len: u64,
}

impl Integers {
    pub fn new(bytes: Bytes, width: usize, signed: bool) -> Result<Self> {
        if ![1, 2, 4, 8].contains(&width) {
            return Err(Error::Invalid(format!("no integer is {width} bytes wide")));
        }
        Ok(Self { len: (bytes.len() / width) as u64, bytes, width, signed })
    }

    pub(super) fn len(&self) -> u64 {
        self.len
    }

    #[inline(always)]
    pub(super) fn get(&self, at: u64) -> i64 {
        // Nearly every call is for a 64-bit offset, and a branch is cheaper than a jump table.
        if self.width == 8 {
            i64::from_le_bytes(self.bytes.as_chunks().0[at as usize])
        } else {
            self.narrow(at)
        }
    }

    fn narrow(&self, at: u64) -> i64 {
        let mut value = [0];
        self.widen(at, &mut value);
        value[0]
    }

    /// Fills `out` with the values from `start` on.
    #[inline(always)]
    pub(super) fn widen(&self, start: u64, out: &mut [i64]) {
        macro_rules! widen {
            ($int:ty) => {{
                let values = &self.bytes.as_chunks().0[start as usize..][..out.len()];
                for (wide, value) in out.iter_mut().zip(values) {
                    *wide = <$int>::from_le_bytes(*value).into();
                }
            }};
        }
        match (self.width, self.signed) {
            (1, false) => widen!(u8),
            (1, true) => widen!(i8),
            (2, false) => widen!(u16),
            (2, true) => widen!(i16),
            (4, false) => widen!(u32),
            (4, true) => widen!(i32),
            // Signed or not: no token or offset needs the top bit.
            _ => widen!(i64),
        }
    }

    /// Starts to bring a value into the CPU's cache. `at` need not be in range.
    #[inline(always)]
    pub(super) fn prefetch(&self, at: u64) {
        let _address = self.bytes.as_ptr().wrapping_add((at as usize).wrapping_mul(self.width));
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch reads nothing and never faults, and every x86-64 CPU has SSE.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(_address.cast());
        }
    }

    /// The same for the start of a run, after which the CPU's own prefetcher takes over.
    pub(super) fn prefetch_run(&self, start: u64, len: usize) {
        const LINE: usize = 64;
        const MOST_LINES: usize = 32;
        let values = (start..start + len as u64).step_by(LINE / self.width);
        values.take(MOST_LINES).for_each(|at| self.prefetch(at));
    }
}
