//! Run-time choice of an instruction set.
//!
//! A kernel is written once. Each back end compiles it with other target features and vectors, and
//! all of them give the same bits.

use std::sync::OnceLock;

use crate::{Error, Result};

mod lanes;
mod partition;
#[cfg(target_arch = "x86_64")]
mod x86;

pub(crate) use lanes::{Kernel, Lanes, Plain};
pub(crate) use partition::Marked;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Isa {
    Scalar,
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(x86::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(x86::Avx512),
}

/// An instruction set that this CPU is known to support.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Backend(Isa);

static ACTIVE: OnceLock<Backend> = OnceLock::new();

impl Backend {
    /// The back ends that this CPU can run, slowest first.
    pub fn available() -> Vec<Self> {
        let everywhere = [Isa::Scalar, Isa::Portable];
        everywhere.into_iter().chain(detected()).map(Backend).collect()
    }

    /// The back end that all orders use: the fastest, unless [`Backend::select`] came first.
    pub fn active() -> Self {
        *ACTIVE.get_or_init(|| Backend(detected().pop().unwrap_or(Isa::Portable)))
    }

    /// Fixes the active back end by name. It has no effect once an order has been used.
    pub fn select(name: &str) -> Result<()> {
        let available = Self::available();
        let Some(&backend) = available.iter().find(|backend| backend.name() == name) else {
            let names: Vec<_> = available.iter().map(|backend| backend.name()).collect();
            let names = names.join(", ");
            return Err(Error::Invalid(format!("no back end {name:?}: this CPU runs {names}")));
        };
        ACTIVE.get_or_init(|| backend);
        Ok(())
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            Isa::Scalar => "scalar",
            Isa::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(_) => "avx512",
        }
    }

    pub(crate) fn run(self, kernel: impl Kernel) {
        match self.0 {
            Isa::Scalar => kernel.run::<1, _>(Plain),
            Isa::Portable => kernel.run::<32, _>(Plain),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(isa) => isa.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(isa) => isa.run(kernel),
        }
    }
}

/// Starts to bring an address into the cache, on CPUs for which stable Rust can.
#[inline(always)]
pub(crate) fn prefetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has it, and it accesses nothing, whatever the address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(_address.cast());
    }
}

#[cfg(target_arch = "x86_64")]
fn detected() -> Vec<Isa> {
    let found = [x86::Avx2::detect().map(Isa::Avx2), x86::Avx512::detect().map(Isa::Avx512)];
    found.into_iter().flatten().collect()
}

#[cfg(not(target_arch = "x86_64"))]
fn detected() -> Vec<Isa> {
    Vec::new()
}
