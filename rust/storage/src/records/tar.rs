//! A tar's members, and WebDataset's way to make records of them.

use std::ops::Range;

use ::tar::{EntryType, Header};

use crate::error::{Error, Location, Result};
pub(super) use crate::tokens::formats::TAR_BLOCK as BLOCK;

/// Of a long name or of PAX's attributes.
const LONGEST_EXTENSION: u64 = 1 << 20;
const CHECKSUM: Range<usize> = 148..156;

/// Some of a tar's bytes.
pub(super) trait Window {
    /// The range lies within the walk's size.
    fn read(&mut self, range: Range<u64>) -> Result<&[u8]>;
}

impl Window for &[u8] {
    fn read(&mut self, range: Range<u64>) -> Result<&[u8]> {
        Ok(&self[range.start as usize..range.end as usize])
    }
}

/// A member that is a field of a record.
pub(super) struct Member<'a> {
    pub key: &'a [u8],
    /// In lower case, as webdataset gives it.
    pub field: &'a str,
    pub data: Range<u64>,
}

/// Goes from one member to the next.
pub(super) struct Walk<'a> {
    shard: &'a Location,
    size: u64,
    /// Where the next header is.
    pub at: u64,
    /// Those of the latest member.
    name: Vec<u8>,
    field: String,
}

/// What the headers before a member's own have said of it.
#[derive(Default)]
struct Extended {
    name: Option<Vec<u8>>,
    size: Option<u64>,
    is_sparse: bool,
}

impl<'a> Walk<'a> {
    pub fn new(shard: &'a Location, size: u64) -> Self {
        Self { shard, size, at: 0, name: Vec::new(), field: String::new() }
    }

    /// None at a block of zeros, or where the bytes end.
    pub fn next(&mut self, window: &mut impl Window) -> Result<Option<Member<'_>>> {
        let mut extended = Extended::default();
        while self.size - self.at >= BLOCK {
            let block = window.read(self.at..self.at + BLOCK)?;
            let Some(header) = self.header(block)? else { break };
            let (kind, stated) = (header.entry_type(), header.entry_size());
            let stated = stated.map_err(|_| self.damaged("has no size"))?;
            let is_extension = matches!(kind.as_byte(), b'x' | b'g' | b'L' | b'K');
            if is_extension {
                if stated > LONGEST_EXTENSION {
                    return Err(self.damaged(&format!("claims {stated} bytes of attributes")));
                }
                let data = self.pass(stated)?;
                extended
                    .note(kind, window.read(data)?)
                    .ok_or_else(|| self.damaged("is garbled"))?;
                continue;
            }
            let Extended { name, size, is_sparse } = std::mem::take(&mut extended);
            self.name.clear();
            self.name.extend_from_slice(&name.map_or_else(|| header.path_bytes(), Into::into));
            if is_sparse || kind.is_gnu_sparse() {
                return Err(self.refusal("is sparse: make the shard again without --sparse"));
            }
            let has_data = !matches!(kind.as_byte(), b'1'..=b'6');
            let data = self.pass(if has_data { size.unwrap_or(stated) } else { 0 })?;
            let Some(dot) = dot_of(&self.name) else { continue };
            if kind.is_hard_link() || kind.is_symlink() {
                return Err(self.refusal(
                    "is a link, or a file that was added twice, and has no bytes of its own: \
                     name each file once, and give tar --dereference and --hard-dereference",
                ));
            }
            if kind.is_file() || kind.is_contiguous() {
                self.field.clear();
                self.field += &String::from_utf8_lossy(&self.name[dot + 1..]);
                match self.field.is_ascii() {
                    true => self.field.make_ascii_lowercase(),
                    false => self.field = self.field.to_lowercase(),
                }
                let (name, field) = (&self.name[..], &self.field[..]);
                return Ok(Some(Member { key: &name[..dot], field, data }));
            }
        }
        Ok(None)
    }

    fn header<'b>(&self, block: &'b [u8]) -> Result<Option<&'b Header>> {
        // In 16 bits, which hold the sum of half a block, since that vectorises twice as well.
        let half = |bytes: &[u8]| u32::from(bytes.iter().map(|&byte| u16::from(byte)).sum::<u16>());
        let sum = |bytes: &[u8]| bytes.chunks(BLOCK as usize / 2).map(half).sum::<u32>();
        let (all, header) = (sum(block), Header::from_byte_slice(block));
        if all == 0 {
            return Ok(None);
        }
        let expected = all - sum(&block[CHECKSUM]) + CHECKSUM.len() as u32 * u32::from(b' ');
        let is_sound = header.cksum().is_ok_and(|stated| stated == expected);
        if is_sound { Ok(Some(header)) } else { Err(self.damaged("does not match its checksum")) }
    }

    /// Moves past a header and so many bytes, and says where those lie.
    fn pass(&mut self, len: u64) -> Result<Range<u64>> {
        let start = self.at + BLOCK;
        let room = (self.size - start) / BLOCK * BLOCK;
        if len > room {
            return Err(Error::invalid(format!(
                "{} is cut short, as when its writer was not closed: at {}, a header claims {len} \
                 bytes, and {} follow. Write or download it again",
                self.shard.display(),
                self.member(),
                self.size - start
            )));
        }
        self.at = start + len.next_multiple_of(BLOCK);
        Ok(start..start + len)
    }

    /// The latest, for errors.
    pub fn member(&self) -> String {
        if self.name.is_empty() {
            "its start".into()
        } else {
            format!("the member {}", quoted(&self.name))
        }
    }

    fn damaged(&self, fault: &str) -> Error {
        let (shard, member) = (self.shard.display(), self.member());
        Error::invalid(format!("{shard} is damaged: a header after {member} {fault}"))
    }

    pub fn refusal(&self, fault: &str) -> Error {
        Error::invalid(format!("in {}, {} {fault}", self.shard.display(), self.member()))
    }
}

impl Extended {
    fn note(&mut self, kind: EntryType, data: &[u8]) -> Option<()> {
        if kind.is_gnu_longname() {
            self.name = data.split(|&byte| byte == 0).next().map(Vec::from);
        }
        // Not through the crate, which ends an attribute at a line end that its value holds.
        let mut rest = if kind.is_pax_local_extensions() { data } else { &[] };
        while rest.first().is_some_and(|&byte| byte != 0) {
            let space = rest.iter().position(|&byte| byte == b' ')?;
            let attribute;
            (attribute, rest) = rest.split_at_checked(number(&rest[..space])?.try_into().ok()?)?;
            let attribute = attribute.get(space + 1..)?.strip_suffix(b"\n")?;
            if let Some(path) = attribute.strip_prefix(b"path=") {
                self.name = Some(path.into());
            } else if let Some(size) = attribute.strip_prefix(b"size=") {
                self.size = Some(number(size)?);
            }
            self.is_sparse |= attribute.starts_with(b"GNU.sparse.");
        }
        Some(())
    }
}

fn number(digits: &[u8]) -> Option<u64> {
    str::from_utf8(digits).ok()?.parse().ok()
}

/// Where a name's key ends, unless the member belongs to no record.
fn dot_of(name: &[u8]) -> Option<usize> {
    let is_slash = |&byte: &u8| byte == b'/';
    let top = name.split(is_slash).next()?;
    let is_metadata = top.len() >= 4 && top.starts_with(b"__") && top.ends_with(b"__");
    let base = name.iter().rposition(is_slash).map_or(0, |slash| slash + 1);
    let dot = name[base..].iter().position(|&byte| byte == b'.')?;
    (dot > 0 && !is_metadata).then_some(base + dot)
}

pub(super) fn quoted(name: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(&name[..name.len().min(300)]))
}
