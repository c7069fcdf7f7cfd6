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

/// One thread's wait.
pub(super) struct Wait {
    began: Instant,
    was_told: bool,
}

impl Wait {
    pub fn new() -> Self {
        Self { began: Instant::now(), was_told: false }
    }

    /// Leaves a notice for this thread, if the wait is long and no other thread has just told.
    pub fn note(&mut self) {
        let waited = self.began.elapsed();
        if waited < FIRST_NOTICE {
            return;
        }
        let mut waits = lock(WAITS.get());
        if waits.latest_notice.is_none_or(|latest| latest.elapsed() >= BETWEEN_NOTICES.min(waited))
        {
            (waits.latest_notice, self.was_told) = (Some(Instant::now()), true);
            let cause =
                waits.troubles.values().next().map_or("reads are slow, but none fails", |c| c);
            NOTICE
                .set(Some(format!("waiting for storage, {} s so far: {cause}", waited.as_secs())));
        }
    }

    pub fn end(&self) {
        if self.was_told {
            let seconds = self.began.elapsed().as_secs();
            NOTICE.set(Some(format!("storage has answered, after {seconds} s")));
        }
    }
}

/// To be logged by a `Poll`, and after the work.
pub fn take_notice() -> Option<String> {
    NOTICE.take()
}
