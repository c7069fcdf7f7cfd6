//! What saved state recognises a corpus by.

use super::Corpus;
use super::supply::{Supply, together};
use crate::{Result, digest};

impl Corpus {
    /// A hash of the counts, and of evenly spread runs of offsets and of tokens. Saved state holds
    /// it, so it never changes. It ignores formats, token types and how indexed files are divided.
    pub fn fingerprint(&self, supply: &impl Supply) -> Result<u64> {
        let mut words = vec![self.documents(), self.tokens(), u64::from(self.indexed)];
        let offsets = together(spread(self.documents()), |document| {
            self.start(supply, document).map(|start| words.push(start))
        });
        let tokens = together(spread(self.tokens()), |token| {
            let (at, within) = self.locate_token(supply, token)?;
            let part = &self.table.parts[at];
            let mask = part.loss.map_or(Ok(1), |loss| loss.get(supply, within));
            let word = part.tokens.get(supply, within)? as u64;
            words.push(if mask? == 0 { !word } else { word });
            Ok(())
        });
        offsets.and(tokens).map(|()| digest(words))
    }
}

/// All of `0..len` if it is short, or else 64 runs of 64 from its start to its end.
fn spread(len: u64) -> impl Iterator<Item = u64> {
    const RUNS: u64 = 64;
    const RUN: u64 = 64;
    let gaps = u128::from(len.saturating_sub(RUNS * RUN));
    (0..len.min(RUNS * RUN))
        .map(move |at| at + (gaps * u128::from(at / RUN) / u128::from(RUNS - 1)) as u64)
}
