//! One read's tries: how long to pause after a failure, and when to give up.

use std::time::{Duration, Instant};

use tokio::time::timeout;

use super::waits::Trouble;
use crate::error::{Error, Fault, Location, Result};

const FIRST_PAUSE: Duration = Duration::from_millis(40);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);
const SILENCE: Duration = Duration::from_secs(2);
/// A wrong endpoint is reported after this. No request is given less, whatever the settings.
pub(super) const SHORT_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Patience {
    OnOpening,
    InRun,
}

/// Whether a failure may pass.
#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Outlook {
    Lasting,
    /// In a run it is an outage. On opening, it is more likely a wrong setting.
    Doubtful,
    Passing,
}

pub(super) struct Retries {
    location: Location,
    limit: Duration,
    patience: Patience,
    began: Option<Instant>,
    first_failure: Option<Instant>,
    pause: Duration,
    trouble: Option<Trouble>,
}

impl Retries {
    pub fn new(location: &Location, limit: Duration, patience: Patience) -> Self {
        let (location, began, first_failure, trouble) = (location.clone(), None, None, None);
        Self { location, limit, patience, began, first_failure, pause: FIRST_PAUSE, trouble }
    }

    pub fn has_failed(&self) -> bool {
        self.first_failure.is_some()
    }

    /// The first call starts the clock.
    pub fn time_left(&mut self) -> Duration {
        self.limit.saturating_sub(self.began.get_or_insert_with(Instant::now).elapsed())
    }

    /// Awaits a try. If that takes long, `silence` is given as the cause of any wait.
    pub async fn watching<T>(&mut self, silence: &str, attempt: impl Future<Output = T>) -> T {
        let mut attempt = std::pin::pin!(attempt);
        if let Ok(outcome) = timeout(SILENCE, &mut attempt).await {
            return outcome;
        }
        if self.trouble.is_none() {
            self.tell(silence);
        }
        attempt.await
    }

    fn tell(&mut self, cause: &str) {
        let told = format!("{}: {cause}", self.location.display());
        self.trouble.get_or_insert_with(Trouble::new).set(told);
    }

    /// The pause before the next try, or else the error to end with.
    pub fn pause_after(&mut self, error: Error, outlook: Outlook) -> Result<Duration> {
        let (Error::Read { fault, cause, location }, false) = (&error, outlook == Outlook::Lasting)
        else {
            return Err(error);
        };
        let failing = self.first_failure.get_or_insert_with(Instant::now).elapsed();
        let mut left = self.time_left();
        if (self.patience, outlook) == (Patience::OnOpening, Outlook::Doubtful) {
            left = left.min(SHORT_WAIT.saturating_sub(failing));
        }
        if left.is_zero() {
            let seconds = self.began.map_or(failing, |began| began.elapsed()).as_secs_f64();
            return Err(Error::Read {
                fault: if let Fault::Other(_) = fault { Fault::Unreachable } else { *fault },
                cause: format!("{cause}, and retries for {seconds:.1} s did not help"),
                location: location.clone(),
            });
        }
        self.tell(&format!("{cause}. Trying again for up to {} s more", left.as_secs()));
        // At random, or a thousand ranks would all come back at once.
        let pause = self.pause.mul_f64(0.5 + fastrand::f64() / 2.0).min(left);
        self.pause = LONGEST_PAUSE.min(self.pause * 2);
        Ok(pause)
    }

    /// As `pause_after`, for a disk or a mount.
    pub fn pause_after_disk(&mut self, error: Error) -> Result<Duration> {
        let may_pass = match error {
            Error::Read { fault: Fault::Other(Some(number)), .. } => is_outage(number),
            // To mend a mount, one takes it away for a moment.
            Error::Read { fault: Fault::Missing, .. } => {
                self.has_failed() && self.patience == Patience::InRun
            }
            _ => false,
        };
        self.pause_after(error, if may_pass { Outlook::Doubtful } else { Outlook::Lasting })
    }
}

/// What NFS, Lustre and FUSE say while their server is away, and a want of descriptors.
#[cfg(unix)]
fn is_outage(number: i32) -> bool {
    use rustix::io::Errno as E;
    let of_mounts = [E::IO, E::STALE, E::TIMEDOUT, E::AGAIN, E::BUSY, E::SHUTDOWN];
    let of_links = [E::NOTCONN, E::CONNABORTED, E::CONNRESET, E::HOSTDOWN, E::HOSTUNREACH];
    let mut all = of_mounts.iter().chain(&of_links).chain(&[E::MFILE, E::NFILE]);
    all.any(|known| known.raw_os_error() == number)
}

#[cfg(not(unix))]
fn is_outage(number: i32) -> bool {
    std::io::Error::from_raw_os_error(number).kind() == std::io::ErrorKind::TimedOut
}
