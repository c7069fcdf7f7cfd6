//! Deterministic orders of sample indices, and their dealing to ranks.
//!
//! An [`Order`] maps positions to indices and knows nothing of ranks. A [`Deal`] says which
//! positions a rank reads and knows nothing of the order. [`fill`] joins the two:
//!
//! ```
//! use shardeck_core::{Cut, Deal, Layout, Permutation, Tail, fill};
//!
//! let order = Permutation::new(10_000_000_000, 0, 0)?;
//! let layout = Layout { replicas: 8, rank: 3, batch_size: 4, tail: Tail::Pad, cut: Cut::Runs };
//! let deal = Deal::new(10_000_000_000, 0, layout)?;
//! let mut first_batch = [0; 4];
//! fill(&order, &deal.slots_from(0), &mut first_batch, 1, &mut || Ok(()))?;
//! assert_eq!(first_batch[0], shardeck_core::index_at(&order, 12)?);
//! # Ok::<(), shardeck_core::Error>(())
//! ```

mod alias;
mod backend;
mod balance;
mod batches;
mod blocks;
mod chunks;
pub mod corpus;
mod deal;
mod error;
mod fill;
mod groups;
mod key;
mod laps;
mod mixture;
mod order;
mod permutation;
mod pieces;
mod powers;
mod race;
mod repeated;
mod schedule;
mod sources;
mod tokens;
mod weights;

pub use alias::{AliasDraws, AliasTable};
pub use backend::Backend;
pub use balance::{MAX_BALANCED, Pool};
pub use batches::{Batches, Packer, Samples, count_windows, gather};
pub use blocks::BlockShuffle;
pub use chunks::{Chunked, ChunkedLaps, Shuffling};
pub use deal::{Cut, Deal, Layout, Slots, Tail, fill_dealt};
pub use error::{CallerError, Error, Poll, Result};
pub use fill::{Positions, Progression, TASK_LEN, fill, index_at, replace};
pub use groups::{Grouping, Sizes};
pub use key::{digest, sample_seeds};
pub use laps::{DroppedLaps, EpochLaps, Laps, ShuffledLaps};
pub use mixture::{Mixture, MixtureEpoch, Source};
pub use order::{Order, Sequential, replace_by_laps};
pub use permutation::Permutation;
pub use powers::relative_powers;
pub use race::Race;
pub use repeated::Repeated;
pub use schedule::{Schedule, Step, Timetable};
pub use sources::{Routed, Share, SourceTable};
pub use tokens::{Budget, Cost, TooLong};

#[cfg(test)]
fn seeded_cases() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config {
        cases: 2000,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..Config::default()
    }
}
