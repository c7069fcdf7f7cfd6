//! Asking again: after a pause if a request fails, and beside it if it is slow.

use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep, timeout_at};

use super::failure::Failure;
use super::settings::Settings;
use crate::io::counts::Counts;
use crate::io::process::PerProcess;

/// Each needs a connection, and so one of the 1,024 descriptors that a process often has.
const READS_AT_ONCE: usize = 256;
const RIVALS_AT_ONCE: usize = 64;
/// A rival is paid for by so many reads, or rivals would swamp a store that is merely busy.
const READS_A_RIVAL: u64 = 10;
const MOST_CREDIT: u64 = 32 * READS_A_RIVAL;
const FIRST_PAUSE: Duration = Duration::from_millis(40);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
/// A read is slow after both of these: a time, and a multiple of the usual time.
const SLOW: Duration = Duration::from_millis(200);
const SLOW_MULTIPLE: u32 = 4;
const MOST_RIVALS: usize = 2;
/// A large read gets more time, as if the link had this rate.
const SLOW_BYTES_A_SECOND: f64 = 2e6;
/// A wrong endpoint is reported after this. No request is given less, whatever the settings.
const SHORT_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Patience {
    OnOpening,
    InRun,
}

static TRAFFIC: PerProcess<Traffic> = PerProcess::new(Traffic::new);

struct Traffic {
    turns: Semaphore,
    rivals: Semaphore,
    credit: AtomicU64,
    /// A running mean of a read's time, in microseconds.
    usual: AtomicU64,
}

impl Traffic {
    fn new() -> Self {
        let (turns, rivals) = (Semaphore::new(READS_AT_ONCE), Semaphore::new(RIVALS_AT_ONCE));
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
}

/// `bytes` is how many are asked for. A listing has no such number, and may take any time.
pub(super) async fn persist<T, Attempt: Future<Output = Result<T, Failure>>>(
    settings: &Settings,
    patience: Patience,
    bytes: Option<u64>,
    counts: &Counts,
    attempt: impl Fn() -> Attempt,
) -> Result<T, Failure> {
    let traffic = TRAFFIC.get();
    let (mut began, mut failed, mut pause, mut is_retry) = (None, None, FIRST_PAUSE, false);
    loop {
        let turn = traffic.turns.acquire().await;
        let began = *began.get_or_insert_with(Instant::now);
        let mut counted = || {
            counts.add_request(std::mem::replace(&mut is_retry, true));
            // The library panics on some requests that it cannot form.
            let unformed = |_| Err(Failure::Other("the URL or a setting is malformed".into()));
            AssertUnwindSafe(attempt())
                .catch_unwind()
                .map(move |caught| caught.unwrap_or_else(unformed))
        };
        let outcome = match bytes {
            Some(bytes) => {
                race(traffic, bytes, settings.retry.saturating_sub(began.elapsed()), counted).await
            }
            None => counted().await,
        };
        drop(turn);
        let failure = match outcome {
            Err(failure) if failure.may_pass() => failure,
            outcome => return outcome,
        };
        let failing = failed.get_or_insert_with(Instant::now).elapsed();
        let mut left = settings.retry.saturating_sub(bytes.map_or(failing, |_| began.elapsed()));
        if patience == Patience::OnOpening && !matches!(failure, Failure::Status(..)) {
            left = left.min(SHORT_WAIT.saturating_sub(failing));
        }
        if left.is_zero() {
            return Err(Failure::GivenUp(Box::new(failure), began.elapsed()));
        }
        // At random, or a thousand ranks would all come back at once.
        sleep(pause.mul_f64(0.5 + fastrand::f64() / 2.0).min(left)).await;
        pause = LONGEST_PAUSE.min(pause * 2);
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
