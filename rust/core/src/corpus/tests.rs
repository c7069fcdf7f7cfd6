//! Damaged indexes, with overflow checks on. The tape's values are tested against the Python twin.

use proptest::prelude::*;

use super::*;

fn integers(values: &[i64]) -> Integers {
    Integers::new(values.iter().flat_map(|value| value.to_le_bytes()).collect(), 8, true).unwrap()
}

/// A part whose token i is i, with some entries of its ends or of its groups overwritten.
fn part(lengths: &[i64], damage: &[(usize, i64, bool)]) -> Part {
    let mut ends: Vec<i64> = (1..=lengths.len()).map(|n| lengths[..n].iter().sum()).collect();
    let mut groups: Vec<i64> = (0..=lengths.len() as i64).collect();
    let tokens: Vec<i64> = (0..lengths.iter().sum()).collect();
    for &(at, value, in_groups) in damage {
        let entries = if in_groups { &mut groups } else { &mut ends };
        entries[at % lengths.len()] = value;
    }
    Part {
        name: "the file".into(),
        tokens: integers(&tokens),
        pieces: lengths.len() as u64,
        ends: integers(&ends),
        origin: 0,
        shift: 0,
        lengths: None,
        groups: Some(integers(&groups)),
        loss: None,
    }
}

fn read(corpus: Corpus, seq_len: u64, seed: Option<u64>) -> Result<()> {
    corpus.fingerprint().ok();
    if corpus.tokens() <= seq_len {
        return Ok(());
    }
    let sequences = Sequences::new(corpus, seq_len, seed, Marks::default())?;
    let mut arrays = [(); 3].map(|()| vec![0; seq_len as usize]);
    let outcomes = (0..sequences.count()).map(|index| {
        let spans = sequences.spans(index, 0)?;
        assert_eq!(spans.iter().map(|span| span.stop - span.start).sum::<u64>(), seq_len + 1);
        sequences.holding(spans[0].document, 0)?;
        let [inputs, targets, positions] = &mut arrays;
        let row = Row { inputs, targets, positions, labels: Labels::None };
        sequences.fill(&[(index, 0)], std::iter::once(row), &mut || Ok(()))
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
        (seq_len, seed, skipped) in (4..40u64, any::<Option<u64>>(), 0..3u64),
    ) {
        let parts = parts.iter().map(|lengths| part(lengths, &damage)).collect();
        let outcome = PartTable::new(parts, 0).and_then(|table| {
            let corpus = Corpus::whole(table, true);
            read(corpus.slice(corpus.documents() * skipped / 4, corpus.documents())?, seq_len, seed)
        });
        if let Err(error) = outcome {
            prop_assert!(!damage.is_empty());
            prop_assert!(error.to_string().starts_with("the file is damaged"), "{error}");
        }
    }
}
