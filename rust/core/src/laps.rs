//! A mixture's sources: anything that gives an order for each lap.

use std::sync::{Arc, Mutex};

use crate::key::{Key, Purpose};
use crate::{Error, Order, Permutation, Result};

/// The orders in which a source is read, one after another.
pub trait Laps: Send + Sync {
    /// The positions in every lap.
    fn lap_len(&self) -> u64;

    /// One lap's map from positions to the source's rows. It has [`Laps::lap_len`] positions.
    fn order(&self, lap: u64) -> Result<Arc<dyn Order>>;

    /// Replaces positions in one lap by the lap that the dataset should be told.
    fn map_laps(&self, lap: u64, positions: &mut [u64]) -> Result<()> {
        positions.fill(lap);
        Ok(())
    }
}

/// The default: a fresh permutation of the rows in each lap.
pub struct ShuffledLaps {
    size: u64,
    key: Key,
}

impl ShuffledLaps {
    pub fn new(size: u64, seed: u64, source: u64) -> Self {
        Self { size, key: Key::new(Purpose::MixtureLap, seed).with(source) }
    }

    pub(crate) fn permutation(&self, lap: u64) -> Permutation {
        Permutation::keyed(self.size, self.key.with(lap))
    }
}

impl Laps for ShuffledLaps {
    fn lap_len(&self) -> u64 {
        self.size
    }

    fn order(&self, lap: u64) -> Result<Arc<dyn Order>> {
        Ok(Arc::new(self.permutation(lap)))
    }
}

type Built = (u64, Arc<dyn Order>);

/// Another order's epochs as laps, each built when it is first read.
pub struct EpochLaps<Build> {
    lap_len: u64,
    shuffled: bool,
    build: Build,
    /// An even lap and an odd one, since a step can straddle two and each may be slow to build.
    recent: [Mutex<Option<Built>>; 2],
}

impl<Build> EpochLaps<Build> {
    /// An order that is not `shuffled` tells its dataset lap 0 each time.
    pub fn new(lap_len: u64, shuffled: bool, build: Build) -> Self {
        Self { lap_len, shuffled, build, recent: Default::default() }
    }
}

impl<Build: Fn(u64) -> Result<Arc<dyn Order>> + Send + Sync> Laps for EpochLaps<Build> {
    fn lap_len(&self) -> u64 {
        self.lap_len
    }

    fn order(&self, lap: u64) -> Result<Arc<dyn Order>> {
        // Nothing waits for the lock: after a fork, its holder may not exist.
        let recent = &self.recent[lap as usize % 2];
        let kept = recent.try_lock().ok().and_then(|kept| kept.clone());
        if let Some((_, order)) = kept.filter(|(kept_lap, _)| *kept_lap == lap) {
            return Ok(order);
        }
        let order = (self.build)(lap)?;
        if order.size() != self.lap_len {
            let (size, expected) = (order.size(), self.lap_len);
            return Err(Error::Invalid(format!("lap {lap} has {size} positions, not {expected}")));
        }
        if let Ok(mut kept) = recent.try_lock() {
            *kept = Some((lap, order.clone()));
        }
        Ok(order)
    }

    fn map_laps(&self, lap: u64, positions: &mut [u64]) -> Result<()> {
        let order = self.order(lap)?;
        if order.has_laps() {
            return order.map_laps(positions);
        }
        positions.fill(if self.shuffled { lap } else { 0 });
        Ok(())
    }
}

/// A source that a remix has dropped. The past still counts its draws, but cannot be read.
pub struct DroppedLaps {
    pub name: String,
}

impl Laps for DroppedLaps {
    fn lap_len(&self) -> u64 {
        crate::error::MAX_LEN
    }

    fn order(&self, _: u64) -> Result<Arc<dyn Order>> {
        Err(Error::Dropped(self.name.clone()))
    }
}
