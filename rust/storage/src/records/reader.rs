//! Find, read, divide: from the numbers of records to their fields.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use shardeck_core::Poll;
use shardeck_core::corpus::{ByteRange, together};

use super::mds;
use super::tar::{BLOCK, Walk};
use crate::error::{Error, Result};
use crate::io::counts::Counts;
use crate::io::file::File;
use crate::io::job::{Draw, Jobs, Start};
use crate::io::maps::{Content, MOST_MAPPED_OF_DATA};
use crate::io::pages::{PAGE, SMALL_PAGE};
use crate::io::peeking::Peeking;
use crate::io::process::{PerProcess, new_id};
use crate::io::ranges::{memory_for, read_all};
use crate::io::tickets::{Reads, Rows, Ticket};
use crate::tokens::corpus::Corpus;
use crate::tokens::view::View;

/// The table of so many records is a few pages.
const FEW_RECORDS: u64 = 1 << 18;

static JOBS: PerProcess<Jobs<Vec<Stored>>> = PerProcess::new(Jobs::new);

/// An MDS shard's, each with its size if that is fixed.
pub struct Columns {
    pub names: Vec<String>,
    pub sizes: Vec<Option<u64>>,
}

/// Where a record lies.
#[derive(Clone)]
pub struct Place {
    pub shard: usize,
    pub row: u64,
    range: ByteRange,
}

/// With its bytes, as its shard has them.
type Stored = (Place, Bytes);

pub struct Records {
    id: u64,
    corpus: Corpus,
    columns: Vec<Columns>,
    /// The number of each shard's columns. A tar has none.
    layouts: Vec<Option<usize>>,
    page: u64,
    mean_size: u64,
}

impl Records {
    pub fn new(
        corpus: &Corpus,
        columns: Vec<Columns>,
        layouts: Vec<Option<usize>>,
    ) -> Result<Arc<Self>> {
        let parts = (0..).map_while(|at| corpus.core.part(at));
        let (shards, rows) = parts.fold((0, 0u64), |(n, rows), part| (n + 1, rows + part.pieces));
        if layouts.len() != shards || layouts.iter().flatten().any(|&at| at >= columns.len()) {
            return Err(Error::invalid("the shards' columns do not fit them".into()));
        }
        let files = corpus.files.iter().filter(|file| file.content == Content::Shard);
        // A small set is soon all in memory, so it gains by maps and by what they read ahead.
        if files.clone().fold(0u64, |sum, file| sum.saturating_add(file.size)) > MOST_MAPPED_OF_DATA
        {
            files.for_each(|file| file.expect_random_reads());
        }
        let has_table = layouts.iter().any(Option::is_none);
        let mean = corpus.core.tokens() / corpus.core.documents().max(1);
        let mean_size = mean.saturating_mul(if has_table { BLOCK } else { 1 });
        // A large page is worth its bytes only if it is used again.
        let are_pages_kept = has_table && (rows <= FEW_RECORDS || corpus.storage.has_cache());
        let page = if are_pages_kept { PAGE } else { SMALL_PAGE };
        Ok(Arc::new(Self {
            id: new_id(),
            corpus: corpus.clone(),
            columns,
            layouts,
            page,
            mean_size,
        }))
    }

    /// Starts these records' reads, if the shards are read by ranges.
    pub fn will_need(
        self: &Arc<Self>,
        records: &[u64],
        counts: &Arc<Counts>,
    ) -> Result<Box<dyn Ticket>> {
        let draws = draws_of(if self.corpus.by_ranges() { records } else { &[] });
        Ok(Box::new(Reads::of(self, &draws, counts, Start::Aside)?))
    }

    /// Each record's place, and its bytes if the shards are read by ranges.
    pub fn begin(
        self: &Arc<Self>,
        records: &[u64],
        counts: Option<&Arc<Counts>>,
        poll: Poll,
    ) -> Result<Vec<(Place, Option<Bytes>)>> {
        let draws = draws_of(records);
        if self.corpus.by_ranges() {
            let own = |(place, bytes): &Stored| (place.clone(), Some(bytes.clone()));
            return Reads::with(self, &draws, counts, poll, |all| {
                all.into_iter().map(own).collect()
            });
        }
        let places = View::new(&self.corpus.files).run(poll, |view| self.find(view, &draws))?;
        Ok(places.into_iter().map(|place| (place, None)).collect())
    }

    /// A local record's bytes, if they take no wait.
    pub fn peek<'a>(&'a self, place: &Place, peeking: &'a mut Peeking) -> Option<&'a [u8]> {
        peeking.at(self.file_of(place), place.range.bytes.clone())
    }

    pub fn read_here(&self, place: &Place, poll: Poll) -> Result<Bytes> {
        poll()?;
        let file = self.file_of(place);
        file.storage.retrying(poll, || file.read_here(place.range.bytes.clone()))
    }

    fn file_of(&self, place: &Place) -> &File {
        &self.corpus.files[place.range.file as usize]
    }

    fn find(&self, view: &View, draws: &[Draw]) -> shardeck_core::Result<Vec<Place>> {
        let (core, mut places) = (&self.corpus.core, Vec::with_capacity(draws.len()));
        together(draws, |&(record, _)| {
            let (shard, row) = core.origin(view, record)?;
            let Range { start, end } = core.locate(view, record)?.1;
            let units = core.part(shard).expect("it holds the record").tokens;
            let range = match self.layouts[shard] {
                Some(_) => units.slice(start, end - start).range(),
                None => ByteRange { file: units.file, bytes: start * BLOCK..end * BLOCK },
            };
            places.push(Place { shard, row, range });
            Ok(())
        })?;
        Ok(places)
    }

    /// Gives `visit` each field's name and bytes, and returns the key, which only a tar has.
    pub fn divide(
        &self,
        place @ Place { shard, row, .. }: &Place,
        bytes: &[u8],
        mut visit: impl FnMut(&str, &[u8]),
    ) -> Result<Option<Vec<u8>>> {
        let location = &self.file_of(place).location;
        let damaged = |cause: &str| {
            let shard = location.display();
            Error::invalid(format!("record {row} of {shard} is damaged or has changed: {cause}"))
        };
        if let Some(Columns { names, sizes }) = self.layouts[*shard].map(|at| &self.columns[at]) {
            let values = mds::values(bytes, sizes);
            let values = values.ok_or_else(|| damaged("its columns' sizes do not add up"))?;
            names.iter().zip(values).for_each(|(name, value)| visit(name, &bytes[value]));
            return Ok(None);
        }
        let (mut walk, mut key) = (Walk::new(location, bytes.len() as u64), None);
        let of_walk = |error: Error| damaged(&error.to_string());
        while let Some(member) = walk.next(&mut &bytes[..]).map_err(of_walk)? {
            if member.key != key.get_or_insert_with(|| member.key.to_vec()) {
                break;
            }
            visit(member.field, &bytes[member.data.start as usize..member.data.end as usize]);
            if walk.at == bytes.len() as u64 {
                return Ok(key);
            }
        }
        Err(damaged("it is not one whole record. Index the shards again"))
    }
}

/// A record is the same in every lap.
fn draws_of(records: &[u64]) -> Vec<Draw> {
    records.iter().map(|&record| (record, 0)).collect()
}

impl Rows for Records {
    type Row = Stored;

    fn jobs() -> &'static Jobs<Vec<Stored>> {
        JOBS.get()
    }

    fn id(&self) -> u64 {
        self.id
    }

    fn memory(&self, rows: u64) -> u64 {
        memory_for(rows, self.mean_size.saturating_mul(rows))
    }

    async fn fetch(
        self: Arc<Self>,
        draws: Arc<[Draw]>,
        counts: Arc<Counts>,
    ) -> Result<Vec<Stored>> {
        let files = &self.corpus.files;
        let view = View::with_pages_of(files, self.page);
        let places = view.settle(&counts, |view| self.find(view, &draws)).await?;
        let wanted: Vec<_> = places.iter().map(|place| place.range.clone()).collect();
        let read = read_all(files, &wanted, &counts).await?;
        Ok(places.into_iter().zip(read).collect())
    }
}
