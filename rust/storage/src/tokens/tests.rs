//! Rows from real files, from a disk and from a web server.

use std::sync::Arc;

use shardeck_core::corpus::{self as core, Labels, Marks, Packing, Row, Shuffle};

use super::corpus::Corpus;
use super::formats::Entry;
use super::selection::Table;
use super::sequences::Sequences;
use crate::error::{Error, Fault, Result};
use crate::io::counts::Counts;
use crate::testing::*;

/// Their index has two pages.
const DOCUMENTS: u64 = 5000;
const SEQ_LEN: usize = 16;
const DRAWS: [(u64, u64); 4] = [(0, 0), (700, 0), (700, 1), (1200, 3)];

/// Datatrove's files, in which each token is its own position.
struct Files {
    site: Site,
    tokens: Vec<u8>,
    ends: Vec<u64>,
}

fn words(values: &[u64]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

impl Files {
    fn new() -> Self {
        let (mut random, mut end) = (fastrand::Rng::with_seed(0), 0);
        let next_end = |_| {
            end += random.u64(1..10);
            end
        };
        let ends: Vec<_> = (0..DOCUMENTS).map(next_end).collect();
        let tokens: Vec<_> = (0..end as u16).flat_map(u16::to_le_bytes).collect();
        let site = Site::new();
        site.write("a.ds", &tokens);
        site.write("a.ds.index", &words(&ends));
        Self { site, tokens, ends }
    }

    fn corpus(&self, way: Way) -> Corpus {
        let entry = Entry {
            path: &self.site.location(way, "a.ds"),
            format: "datatrove",
            dtype: "uint16",
            tokens: self.tokens.len() as u64 / 2,
            documents: Some(DOCUMENTS),
            pieces: DOCUMENTS,
            file: facts_of(&self.tokens),
            index: facts_of(&words(&self.ends)),
            loss_checksum: None,
            loss_path: None,
            loss_header: 0,
            table: None,
            table_offset: 0,
        };
        Corpus::new(&self.site.storage(way), [entry].into_iter(), [].into_iter(), &[]).unwrap()
    }
}

fn sequences(corpus: &Corpus, shuffle: Shuffle) -> Arc<Sequences> {
    let marks = Marks { isolate_documents: true, ..Marks::default() };
    let core =
        core::Sequences::new(corpus.core.clone(), SEQ_LEN as u64, shuffle, Packing::None, marks);
    Sequences::new(corpus, core.unwrap())
}

/// Each draw's inputs, targets and positions.
fn rows(
    sequences: &Arc<Sequences>,
    draws: &[(u64, u64)],
    counts: Option<&Arc<Counts>>,
) -> Result<Vec<[[i64; SEQ_LEN]; 3]>> {
    let mut arrays = vec![[[0; SEQ_LEN]; 3]; draws.len()];
    let rows = arrays.iter_mut().map(|[inputs, targets, positions]| Row {
        inputs,
        targets,
        positions,
        labels: Labels::None,
    });
    sequences.fill(draws, rows, counts, &mut || Ok(())).map(|()| arrays)
}

#[test]
fn stored_order_gives_the_tokens_as_they_lie() {
    let files = Files::new();
    for way in EVERY_WAY {
        let rows = rows(&sequences(&files.corpus(way), Shuffle::Nothing), &[(700, 0)], None);
        assert_eq!(rows.unwrap()[0][0], std::array::from_fn(|at| (700 * SEQ_LEN + at) as i64));
    }
}

#[test]
fn rows_by_ranges_equal_mapped_rows() {
    let files = Files::new();
    let read = |way| rows(&sequences(&files.corpus(way), Shuffle::Documents(1)), &DRAWS, None);
    let [mapped, others @ ..] = EVERY_WAY.map(|way| read(way).unwrap());
    assert_ne!(mapped[1], mapped[2]);
    others.iter().for_each(|rows| assert_eq!(rows, &mapped));
}

#[test]
fn a_selection_is_the_same_in_memory_and_saved() {
    let files = Files::new();
    let (mut table, mut tokens) = (Vec::new(), Vec::new());
    for document in (1..DOCUMENTS as usize).step_by(250) {
        tokens.extend(files.ends[document - 1] as i64..files.ends[document] as i64);
        table.extend(words(&[document as u64, tokens.len() as u64]));
    }
    let saved = [b"header", &table[..]].concat();
    files.site.write("chosen", &saved);
    for way in EVERY_WAY {
        let path = &files.site.location(way, "chosen");
        let saved = Table::Saved { path, facts: facts_of(&saved), header: 6 };
        for table in [Table::InMemory(table.clone().into()), saved] {
            let corpus = files.corpus(way).with_selection(table, tokens.len() as u64).unwrap();
            let rows = rows(&sequences(&corpus, Shuffle::Nothing), &[(1, 0)], None).unwrap();
            assert_eq!(rows[0][0], tokens[SEQ_LEN..2 * SEQ_LEN]);
        }
    }
}

#[test]
fn a_missing_index_is_named() {
    let files = Files::new();
    std::fs::remove_file(files.site.path("a.ds.index")).unwrap();
    for way in EVERY_WAY {
        let outcome = rows(&sequences(&files.corpus(way), Shuffle::Documents(1)), &DRAWS, None);
        let index = files.site.location(way, "a.ds.index");
        assert!(
            matches!(outcome, Err(Error::Read { fault: Fault::Missing, location, .. }) if location == index)
        );
    }
}

#[test]
fn a_ticket_keeps_its_reads_until_it_is_dropped() {
    let files = Files::new();
    let sequences = sequences(&files.corpus(Way::Http), Shuffle::Documents(1));
    let (ahead, later) = (Arc::default(), Arc::<Counts>::default());
    let ticket = sequences.will_need(&DRAWS, &ahead).unwrap();
    assert!(!ticket.was_used());

    let first = rows(&sequences, &DRAWS, Some(&later)).unwrap();
    assert!(ticket.is_ready() && ticket.was_used());
    assert_eq!(later.totals().0, 0);

    drop(ticket);
    assert_eq!(rows(&sequences, &DRAWS, Some(&later)).unwrap(), first);
    assert!(later.totals().0 > 0);
}
