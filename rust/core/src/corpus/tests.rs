//! Damaged indexes, with overflow checks on. The tape's values are tested against the Python twin.

use std::cell::RefCell;
use std::collections::HashSet;

use proptest::prelude::*;

use super::*;

/// Files that are either held, or at hand only where an earlier try has asked for them.
#[derive(Default)]
struct Files {
    bytes: Vec<Vec<u8>>,
    are_held: bool,
    at_hand: HashSet<(FileId, u64)>,
    asked: RefCell<Vec<(FileId, u64)>>,
}

impl Supply for Files {
    fn held(&self, file: FileId) -> Option<&[u8]> {
        self.are_held.then(|| &*self.bytes[file as usize])
    }

    fn copy(&self, file: FileId, at: u64, out: &mut [u8]) -> std::result::Result<(), Missing> {
        if !self.at_hand.contains(&(file, at)) {
            self.asked.borrow_mut().push((file, at));
            return Err(Missing);
        }
        out.copy_from_slice(&self.bytes[file as usize][at as usize..][..out.len()]);
        Ok(())
    }
}

impl Files {
    fn add(&mut self, values: &[i64]) -> Integers {
        self.bytes.push(values.iter().flat_map(|value| value.to_le_bytes()).collect());
        let (file, len) = (self.bytes.len() as FileId - 1, values.len() as u64);
        Integers { file, offset: 0, len, kind: IntegerType::I64 }
    }

    fn settle<T>(&mut self, work: impl Fn(&Self) -> Result<T>) -> Result<T> {
        loop {
            match work(self) {
                Err(Error::Missing) => {
                    assert!(!self.asked.get_mut().is_empty());
                    self.at_hand.extend(self.asked.take());
                }
                outcome => return outcome,
            }
        }
    }

    /// A part whose token i is i, with some entries of its ends or of its groups overwritten.
    fn part(&mut self, lengths: &[i64], damage: &[(usize, i64, bool)]) -> Part {
        let mut ends: Vec<i64> = (1..=lengths.len()).map(|n| lengths[..n].iter().sum()).collect();
        let mut groups: Vec<i64> = (0..=lengths.len() as i64).collect();
        let tokens: Vec<i64> = (0..lengths.iter().sum()).collect();
        for &(at, value, in_groups) in damage {
            let entries = if in_groups { &mut groups } else { &mut ends };
            entries[at % lengths.len()] = value;
        }
        let mut part = Part::even("the file".into(), self.add(&tokens), lengths.len() as u64);
        (part.ends, part.groups) = (Some(self.add(&ends)), Some(self.add(&groups)));
        // Only what is held gets swept, so the two kinds of files show that it changes nothing.
        while part.sweep::<7>(self) {}
        part
    }
}

/// Every sequence's inputs.
fn read(
    files: &mut Files,
    corpus: Corpus,
    seq_len: u64,
    shuffle: Shuffle,
    packing: usize,
) -> Result<Vec<Vec<i64>>> {
    files.settle(|files| corpus.fingerprint(files)).ok();
    files.at_hand.clear();
    if corpus.tokens() <= seq_len {
        return Ok(Vec::new());
    }
    let whole = |files: &Files| {
        let mut lengths = vec![0; corpus.documents() as usize];
        corpus.lengths_from(files, 0, &mut lengths)?;
        let lengths: Vec<_> = lengths.into_iter().map(|length| length as u32).collect();
        Whole::new(&lengths, seq_len, Overlong::Split, &mut || Ok(()))
    };
    let (is_packed, packing) = match packing {
        0 => (false, Packing::None),
        1 => (true, Packing::BestFit),
        _ => (true, Packing::Whole(files.settle(whole)?)),
    };
    let sequences = Sequences::new(corpus, seq_len, shuffle, packing, Marks::default())?;
    let outcomes = (0..sequences.count()).map(|index| {
        let spans = files.settle(|files| sequences.spans(files, index, 0))?;
        let filled = spans.iter().map(|span| span.len()).sum::<u64>();
        assert!(if is_packed { (1..=seq_len).contains(&filled) } else { filled == seq_len + 1 });
        files.settle(|files| sequences.holding(files, spans[0].document, 0))?;
        let choice = files.settle(|files| sequences.choose(files, index, 0))?;
        let bytes_of = |ByteRange { file, bytes }| {
            &files.bytes[file as usize][bytes.start as usize..bytes.end as usize]
        };
        let [mut inputs, mut targets, mut positions] = [(); 3].map(|()| vec![0; seq_len as usize]);
        let (targets, positions) = (&mut targets, &mut positions);
        let row = Row { inputs: &mut inputs, targets, positions, labels: Labels::None };
        row.write(&choice, &choice.ranges().map(bytes_of).collect::<Vec<_>>(), sequences.marks());
        Ok(inputs)
    });
    outcomes.collect::<Vec<_>>().into_iter().collect()
}

proptest! {
    #![proptest_config(crate::seeded_cases())]

    #[test]
    fn unchecked_offsets_are_read_or_refused(
        parts in prop::collection::vec(prop::collection::vec(0..6i64, 1..90), 1..4),
        damage in prop::collection::vec(
            (any::<usize>(), prop_oneof![4 => 0..200i64, 1 => any::<i64>()], any::<bool>()),
            0..5,
        ),
        (seq_len, seed, way, skipped) in (4..40u64, any::<u64>(), 0..3usize, 0..3u64),
        packing in 0..3usize,
    ) {
        let shuffle = [Shuffle::Nothing, Shuffle::Cuts(seed), Shuffle::Documents(seed)][way];
        let outcomes = [true, false].map(|are_held| {
            let mut files = Files { are_held, ..Files::default() };
            let parts = parts.iter().map(|lengths| files.part(lengths, &damage)).collect();
            let corpus = Corpus::new(parts, true)?;
            let all = corpus.documents();
            let slice = files.settle(|files| corpus.slice(files, all * skipped / 4, all))?;
            let (documents, tokens) = slice.bounds();
            read(&mut files, corpus.with_bounds(documents, tokens)?, seq_len, shuffle, packing)
        });
        prop_assert_eq!(outcomes[0].as_ref().ok(), outcomes[1].as_ref().ok());
        for error in outcomes.into_iter().filter_map(Result::err) {
            prop_assert!(!damage.is_empty());
            prop_assert!(error.to_string().starts_with("the file is damaged"), "{error}");
        }
    }
}
