//! Arrays of little-endian integers at any alignment: Megatron's index files are not padded.

use super::supply::{ByteRange, FileId, Missing, Supply};
use crate::backend::prefetch as prefetch_line;
use crate::{Error, Result};

const CACHE_LINE: usize = 64;

#[derive(Clone, Copy, Debug)]
pub struct IntegerType {
    width: u8,
    signed: bool,
}

impl IntegerType {
    pub const U8: Self = Self { width: 1, signed: false };
    pub const U32: Self = Self { width: 4, signed: false };
    pub const I32: Self = Self { width: 4, signed: true };
    pub const I64: Self = Self { width: 8, signed: true };

    /// From numpy's name, such as "uint16".
    pub fn named(name: &str) -> Result<Self> {
        let width = match name.strip_prefix('u').unwrap_or(name) {
            "int8" => 1,
            "int16" => 2,
            "int32" => 4,
            "int64" => 8,
            _ => return Err(Error::Invalid(format!("{name:?} is not an integer type"))),
        };
        Ok(Self { width, signed: !name.starts_with('u') })
    }

    pub fn width(self) -> u64 {
        self.width.into()
    }

    /// Fills `out` with the first values in `bytes`.
    #[inline(always)]
    pub(super) fn widen(self, bytes: &[u8], out: &mut [i64]) {
        macro_rules! widen {
            ($int:ty) => {{
                let values = &bytes.as_chunks().0[..out.len()];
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
}

/// Where an array lies. Its maker has checked that the file is long enough.
#[derive(Clone, Copy, Debug)]
pub struct Integers {
    pub file: FileId,
    pub offset: u64,
    pub len: u64,
    pub kind: IntegerType,
}

impl Integers {
    pub fn slice(self, first: u64, len: u64) -> Self {
        Self { offset: self.offset + first * self.kind.width(), len, ..self }
    }

    pub fn range(self) -> ByteRange {
        let end = self.offset + self.len * self.kind.width();
        ByteRange { file: self.file, bytes: self.offset..end }
    }

    #[inline(always)]
    pub(super) fn get(&self, supply: &impl Supply, at: u64) -> std::result::Result<i64, Missing> {
        // Nearly every call is for a 64-bit offset in memory.
        if self.kind.width == 8
            && let Some(bytes) = supply.held(self.file)
        {
            let start = (self.offset + at * 8) as usize;
            return Ok(i64::from_le_bytes(bytes[start..start + 8].as_chunks().0[0]));
        }
        self.get_any(supply, at)
    }

    #[inline(never)]
    fn get_any(&self, supply: &impl Supply, at: u64) -> std::result::Result<i64, Missing> {
        let (start, mut copied, mut value) = (self.slice(at, 1).offset, [0; 8], [0]);
        let bytes = match supply.held(self.file) {
            Some(bytes) => &bytes[start as usize..],
            None => {
                supply.copy(self.file, start, &mut copied[..self.kind.width.into()])?;
                &copied
            }
        };
        self.kind.widen(bytes, &mut value);
        Ok(value[0])
    }

    /// All its values, if they have 64 bits and are in memory.
    #[inline(always)]
    pub(super) fn words(self, supply: &impl Supply) -> Option<impl Iterator<Item = u64>> {
        let (bytes, range) = (supply.held(self.file)?, self.range().bytes);
        let words = bytes.get(range.start as usize..range.end as usize)?.as_chunks().0;
        (self.kind.width == 8).then(|| words.iter().map(|word| u64::from_le_bytes(*word)))
    }

    /// Starts to bring a value into the CPU's cache. `at` need not be in range.
    #[inline(always)]
    pub(super) fn prefetch(&self, supply: &impl Supply, at: u64) {
        if let Some(bytes) = supply.held(self.file) {
            let start = self.offset.wrapping_add(at.wrapping_mul(self.kind.width()));
            prefetch_line(bytes.as_ptr().wrapping_add(start as usize));
        }
    }
}

/// Starts to bring the start of a run into the CPU's cache. Its own prefetcher then takes over.
#[inline(always)]
pub fn prefetch(bytes: &[u8]) {
    const MOST_BYTES: usize = 8192;
    for at in (0..bytes.len().min(MOST_BYTES)).step_by(CACHE_LINE) {
        prefetch_line(bytes.as_ptr().wrapping_add(at));
    }
}
