//! Turns for requests, and rivals beside a request that is slow.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, timeout_at};

use super::failure::Failure;
use crate::io::descriptors::DESCRIPTORS;
use crate::io::retries::{Retries, SHORT_WAIT};

/// Of the requests that may be under way, one in so many is kept for rivals.
const REQUESTS_A_RIVAL: usize = 5;
/// A rival is paid for by so many reads, or rivals would swamp a store that is merely busy.
const READS_A_RIVAL: u64 = 10;
const MOST_CREDIT: u64 = 32 * READS_A_RIVAL;
/// A read is slow after both of these: a time, and a multiple of the usual time.
const SLOW: Duration = Duration::from_millis(200);
const SLOW_MULTIPLE: u32 = 4;
const MOST_RIVALS: usize = 2;
/// A large read gets more time, as if the link had this rate.
const SLOW_BYTES_A_SECOND: f64 = 2e6;

pub(super) struct Traffic {
    turns: Semaphore,
    rivals: Semaphore,
    credit: AtomicU64,
    /// A running mean of a read's time, in microseconds.
    usual: AtomicU64,
}

impl Traffic {
    pub fn new() -> Self {
        let requests = DESCRIPTORS.get().requests();
        let rivals = requests / REQUESTS_A_RIVAL;
        let (turns, rivals) = (Semaphore::new(requests - rivals), Semaphore::new(rivals));
        Self { turns, rivals, credit: MOST_CREDIT.into(), usual: AtomicU64::new(100_000) }
    }

    fn slow(&self) -> Duration {
        SLOW.max(Duration::from_micros(self.usual.load(Ordering::Relaxed)) * SLOW_MULTIPLE)
    }

    /// A read that has waited long gets one even without credit.
    fn allow_rival(&self, waited: Duration) -> Option<SemaphorePermit<'_>> {
        let turn = self.rivals.try_acquire().ok()?;
        (waited >= SHORT_WAIT || self.change_credit(|left| left.checked_sub(READS_A_RIVAL)))
            .then_some(turn)
    }

    fn change_credit(&self, change: impl FnMut(u64) -> Option<u64>) -> bool {
        self.credit.fetch_update(Ordering::Relaxed, Ordering::Relaxed, change).is_ok()
    }

    fn note(&self, time: Duration) {
        self.change_credit(|left| Some(MOST_CREDIT.min(left + 1)));
        let usual = self.usual.load(Ordering::Relaxed);
        self.usual.store((usual * 15 + time.as_micros() as u64) / 16, Ordering::Relaxed);
    }

    /// One try, in its turn. Without `bytes` it may take any time, and has no rival.
    pub async fn send<T, Request: Future<Output = Result<T, Failure>>>(
        &self,
        retries: &mut Retries,
        bytes: Option<u64>,
        mut request: impl FnMut() -> Request,
    ) -> Result<T, Failure> {
        let _turn = self.turns.acquire().await;
        let left = retries.time_left();
        // The library panics on some requests that it cannot form.
        let unformed = |_| Err(Failure::Other("the URL or a setting is malformed".into()));
        let mut caught =
            || AssertUnwindSafe(request()).catch_unwind().map(move |c| c.unwrap_or_else(unformed));
        let outcome = async move {
            match bytes {
                Some(bytes) => race(self, bytes, left, caught).await,
                None => Box::pin(caught()).await,
            }
        };
        retries.watching("the store has not answered", outcome).await
    }
}

/// The first outcome of a request and of the rivals that are sent, on other connections, if it is slow.
async fn race<T, Attempt: Future<Output = Result<T, Failure>>>(
    traffic: &Traffic,
    bytes: u64,
    left: Duration,
    mut attempt: impl FnMut() -> Attempt,
) -> Result<T, Failure> {
    let (began, transfer) =
        (Instant::now(), Duration::from_secs_f64(bytes as f64 / SLOW_BYTES_A_SECOND));
    let (deadline, mut slow) = (began + left.max(SHORT_WAIT) + transfer, traffic.slow() + transfer);
    let (mut running, mut turns) = (FuturesUnordered::new(), Vec::new());
    running.push(attempt());
    while Instant::now() < deadline {
        if let Ok(Some(outcome)) =
            timeout_at(deadline.min(Instant::now() + slow), running.next()).await
        {
            return outcome.inspect(|_| traffic.note(began.elapsed()));
        }
        if turns.len() < MOST_RIVALS
            && Instant::now() < deadline
            && let Some(turn) = traffic.allow_rival(began.elapsed())
        {
            turns.push(turn);
            running.push(attempt());
            slow *= 2;
        }
    }
    Err(Failure::Silent)
}
