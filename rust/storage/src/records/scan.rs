//! One pass over a tar's headers, to find where its records end.

use std::ops::Range;

use bytes::Bytes;
use rustc_hash::FxHashMap;
use shardeck_core::Poll;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use super::tar::{BLOCK, Walk, Window, quoted};
use crate::error::{Error, Result};
use crate::io::opened::Opened;

/// A disk is read only at the headers, and further if the fields between them are small.
const NEAR_READS: Range<u64> = 3 * BLOCK..64 << 10;
const SMALL_FIELD: u64 = 4 << 10;
const FAR_READ: u64 = 4 << 20;
const MOST_FIELDS: usize = 4096;
const MOST_SHAPES: usize = 16;

/// The records that have the same fields.
pub struct Shape {
    pub fields: Vec<String>,
    pub records: u64,
    pub first_key: Vec<u8>,
}

#[derive(Default)]
pub struct Scan {
    /// The block at which each record ends, as little-endian u32s.
    pub ends: Vec<u8>,
    /// Each record's, with a NUL after it.
    pub keys: Vec<u8>,
    /// The first few.
    pub shapes: Vec<Shape>,
}

struct Reading<'a> {
    shard: &'a Opened,
    poll: Poll<'a>,
    is_far: bool,
    first: u64,
    /// Where the latest run of headers began, and how far it has come.
    run: Range<u64>,
    bytes: Bytes,
}

impl Window for Reading<'_> {
    fn read(&mut self, Range { start, end }: Range<u64>) -> Result<&[u8]> {
        let before = self.run.end - self.run.start;
        self.run = if start > self.run.end + SMALL_FIELD { start } else { self.run.start }..end;
        if start < self.first || end > self.first + self.bytes.len() as u64 {
            (self.poll)()?;
            // A run of headers is likely to be as long as the one before.
            let near = before.clamp(NEAR_READS.start, NEAR_READS.end);
            let range = start..end.max(start + if self.is_far { FAR_READ } else { near });
            (self.first, self.bytes) = (start, self.shard.read(range, self.poll)?);
        }
        Ok(&self.bytes[(start - self.first) as usize..(end - self.first) as usize])
    }
}

#[derive(Default)]
struct Record {
    key: Vec<u8>,
    fields: Vec<String>,
    end: u64,
}

impl Scan {
    pub fn of(shard: &Opened, poll: Poll) -> Result<Self> {
        let (location, size) = (&shard.file.location, shard.file.size);
        if size / BLOCK > u32::MAX.into() {
            let shard = location.display();
            return Err(Error::invalid(format!(
                "{shard} has {size} bytes, and must be under 2 TiB"
            )));
        }
        let (is_far, bytes) = (shard.is_far(), Bytes::new());
        let window = &mut Reading { shard, poll, is_far, first: 0, run: 0..0, bytes };
        let (mut scan, mut walk) = (Self::default(), Walk::new(location, size));
        let (mut record, mut seen) = (Record::default(), FxHashMap::default());
        let mut close = |record: &mut Record| match record.fields.is_empty() {
            true => Ok(()),
            false => scan
                .add(record, &mut seen)
                .map_err(|fault| Error::invalid(format!("in {}, {fault}", location.display()))),
        };
        while let Some(member) = walk.next(window)? {
            if member.key != record.key {
                close(&mut record)?;
                member.key.clone_into(&mut record.key);
            }
            if record.fields.iter().any(|field| field == member.field) || member.field == "__key__"
            {
                return Err(walk.refusal("comes twice in its record: give each record its own key"));
            }
            if record.fields.len() == MOST_FIELDS {
                let fault = format!("is in a record of over {MOST_FIELDS} fields. {KEY_RULE}");
                return Err(walk.refusal(&fault));
            }
            record.fields.push(member.field.into());
            record.end = walk.at;
        }
        check_ending(&walk, window)?;
        close(&mut record)?;
        Ok(scan)
    }

    /// It empties the record. `seen` has a hash of the fields for a hash of each key.
    fn add(
        &mut self,
        Record { key, fields, end }: &mut Record,
        seen: &mut FxHashMap<u128, u64>,
    ) -> std::result::Result<(), String> {
        let last = fields.len() - 1;
        let name = |field: &str| quoted(&[key, &b"."[..], field.as_bytes()].concat());
        let hash = fields.iter().fold(0u64, |sum, it| sum.wrapping_add(xxh3_64(it.as_bytes())));
        // A key that comes back with all the same fields is another whole record.
        if *seen.entry(xxh3_128(key)).or_insert(hash) != hash {
            return Err(format!(
                "the member {} lies apart from the rest of its record, or was added again: make \
                 the shard again from a sorted list, or from a folder with tar --sort=name",
                name(&fields[last])
            ));
        }
        self.ends.extend(((*end / BLOCK) as u32).to_le_bytes());
        self.keys.extend(key.iter().chain(&[0]));
        fields.sort_unstable();
        if let Some(shape) = self.shapes.iter_mut().find(|shape| shape.fields == *fields) {
            shape.records += 1;
        } else if self.shapes.len() < MOST_SHAPES {
            self.shapes.push(Shape { fields: fields.clone(), records: 1, first_key: key.clone() });
        }
        fields.clear();
        Ok(())
    }
}

const KEY_RULE: &str = "A key ends at the first dot of a file's name";

/// Zeros must follow the last member, and nothing else.
fn check_ending(walk: &Walk, window: &mut Reading) -> Result<()> {
    let size = window.shard.file.size;
    if size - walk.at < BLOCK {
        return Err(walk.refusal(
            "is not followed by the archive's end, as when its writer was not closed, so records \
             or fields may be lost: write or download the shard again",
        ));
    }
    for start in (walk.at..size).step_by(FAR_READ as usize) {
        if window.read(start..size.min(start + FAR_READ))?.iter().any(|&byte| byte != 0) {
            return Err(walk.refusal(
                "is followed by zeros and then more data, which would be lost: the shard has a \
                 hole, or is several that were joined with cat. Keep them apart",
            ));
        }
    }
    Ok(())
}
