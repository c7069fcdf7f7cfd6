//! What a long wait is for, in words that the waiting thread can log.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::process::{PerProcess, lock, new_id};

const FIRST_NOTICE: Duration = Duration::from_secs(5);
const BETWEEN_NOTICES: Duration = Duration::from_secs(30);

static WAITS: PerProcess<Mutex<Waits>> = PerProcess::new(Mutex::default);

thread_local! {
    static NOTICE: Cell<Option<String>> = const { Cell::new(None) };
}

#[derive(Default)]
struct Waits {
    /// The oldest first.
    troubles: BTreeMap<u64, String>,
    latest_notice: Option<Instant>,
}

/// Why one read is late. It is told for as long as it is kept.
pub(super) struct Trouble(u64);

impl Trouble {
    pub fn new() -> Self {
        Self(new_id())
    }

    pub fn set(&self, cause: String) {
        lock(WAITS.get()).troubles.insert(self.0, cause);
    }
}

impl Drop for Trouble {
    fn drop(&mut self) {
        lock(WAITS.get()).troubles.remove(&self.0);
    }
}

/// Leaves a notice for this thread, if its wait has been long and no other thread has just told.
pub(super) fn note(waited: Duration) {
    if waited < FIRST_NOTICE {
        return;
    }
    let mut waits = lock(WAITS.get());
    if waits.latest_notice.is_none_or(|latest| latest.elapsed() >= BETWEEN_NOTICES.min(waited)) {
        waits.latest_notice = Some(Instant::now());
        let cause = waits.troubles.values().next().map_or("reads are slow, but none fails", |c| c);
        NOTICE.set(Some(format!("waiting for storage, {} s so far: {cause}", waited.as_secs())));
    }
}

/// For a `Poll` to log.
pub fn take_notice() -> Option<String> {
    NOTICE.take()
}
