//! Keys, the only source of randomness. Every order's values depend on this file.

/// What a key is for, so that two kinds of order never share one.
#[derive(Clone, Copy)]

pub(crate) enum Purpose {
    Shuffle = 1,
    MixtureSplit = 2,
    MixtureLap = 3,
    AliasDraw = 4,
    Race = 5,
    BlockOrder = 6,
    BlockWindow = 7,
    TokenBatches = 8,
    Digest = 9,
    Tape = 10,
    SampleSeed = 11,
    GroupedBatches = 12,
    WholeDocuments = 13,
    Chunks = 14,
}

/// A hash of a sequence of words, which doubles as 64 random bits.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Key(pub u64);

impl Key {
    pub fn new(purpose: Purpose, seed: u64) -> Self {
        Key(0).with(purpose as u64).with(seed)
    }

    /// Absorbs one more word, through SplitMix64's increment and finaliser.
    #[inline(always)]
    pub fn with(self, word: u64) -> Self {
        let mut x = (self.0 ^ word).wrapping_add(0x9E37_79B9_7F4A_7C15);
        x = (x ^ (x >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        x = (x ^ (x >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        Key(x ^ (x >> 31))
    }

    /// Scales the key's bits into `0..bound`.
    #[inline(always)]
    pub fn below(self, bound: u64) -> u64 {
        ((u128::from(self.0) * u128::from(bound)) >> 64) as u64
    }
}

/// Replaces each position of an epoch by a seed of 63 bits. Streams are independent.
pub fn sample_seeds(seed: u64, epoch: u64, stream: u64, positions: &mut [u64]) {
    let key = Key::new(Purpose::SampleSeed, seed).with(stream).with(epoch);
    positions.iter_mut().for_each(|value| *value = key.with(*value).0 >> 1);
}

/// A fingerprint by which saved state recognises an array that it is too small to hold.
pub fn digest(words: impl IntoIterator<Item = u64>) -> u64 {
    let key = Key::new(Purpose::Digest, 0);
    // A sum of independent terms pipelines; a chain of hashes would not.
    (0..).zip(words).fold(0, |sum: u64, (at, word)| sum.wrapping_add(key.with(at).with(word).0))
}
