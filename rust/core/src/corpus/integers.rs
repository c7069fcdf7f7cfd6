//! Arrays of little-endian integers at any alignment: Megatron's index files are not padded.

use bytes::Bytes;

use crate::{Error, Result};

#[derive(Clone, Copy)]
enum Kind {
    U8,
    I8,
    U16,
    I16,
    U32,
    I32,
    /// Signed or not: no token or offset needs the top bit.
    I64,
}

/// Evaluates `$body` with `$int` as the type of a [`Kind`].
macro_rules! with_type {
    ($kind:expr, $int:ident => $body:expr) => {
        with_type!($kind, $int, $body, U8 u8, I8 i8, U16 u16, I16 i16, U32 u32, I32 i32, I64 i64)
    };
    ($kind:expr, $int:ident, $body:expr, $($name:ident $type:ty),*) => {
        match $kind {
            $(Kind::$name => {
                type $int = $type;
                $body
            })*
        }
    };
}

pub struct Integers {
    bytes: Bytes,
    kind: Kind,
    len: u64,
}

impl Integers {
    pub fn new(bytes: Bytes, width: usize, signed: bool) -> Result<Self> {
        let kind = match (width, signed) {
            (1, false) => Kind::U8,
            (1, true) => Kind::I8,
            (2, false) => Kind::U16,
            (2, true) => Kind::I16,
            (4, false) => Kind::U32,
            (4, true) => Kind::I32,
            (8, _) => Kind::I64,
            _ => return Err(Error::Invalid(format!("no integer is {width} bytes wide"))),
        };
        Ok(Self { len: (bytes.len() / width) as u64, bytes, kind })
    }

    pub(super) fn len(&self) -> u64 {
        self.len
    }

    #[inline(always)]
    pub(super) fn get(&self, at: u64) -> i64 {
        with_type!(self.kind, Int => Int::from_le_bytes(self.bytes.as_chunks().0[at as usize]) as i64)
    }

    /// Fills `out` with the values from `start` on.
    pub(super) fn widen(&self, start: u64, out: &mut [i64]) {
        with_type!(self.kind, Int => {
            let values = &self.bytes.as_chunks().0[start as usize..][..out.len()];
            for (wide, value) in out.iter_mut().zip(values) {
                *wide = Int::from_le_bytes(*value) as i64;
            }
        });
    }
}
