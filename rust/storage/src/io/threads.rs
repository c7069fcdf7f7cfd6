//! The threads on which reads run, and how a caller waits for them.

use std::sync::LazyLock;
use std::time::Duration;

use shardeck_core::Poll;
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;

use super::process::PerProcess;
use super::waits::Wait;
use crate::error::{Error, Result};

const COUNT: usize = 2;
/// Each holds a thread while it waits for a mount.
pub(super) const DISK_READS_AT_ONCE: usize = 64;
/// For those, and a few more for look-ups of names and keys. A busy pool never shrinks,
/// so without this it would creep up to 512.
const MOST_BLOCKING: usize = DISK_READS_AT_ONCE + 8;
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub(crate) static THREADS: PerProcess<Threads> =
    PerProcess::new(|| Threads { runtime: LazyLock::new(start) });

/// Another value of the same process may keep a reference to it, to spare a system call.
pub(crate) struct Threads {
    runtime: LazyLock<std::io::Result<Runtime>>,
}

fn start() -> std::io::Result<Runtime> {
    let mut builder = Builder::new_multi_thread();
    builder
        .worker_threads(COUNT)
        .max_blocking_threads(MOST_BLOCKING)
        .thread_name("shardeck")
        .enable_all()
        .build()
}

impl Threads {
    /// False in a forked child.
    pub fn are_ours(&self) -> bool {
        std::ptr::eq(self, THREADS.get())
    }

    pub fn runtime(&self) -> Result<&Runtime> {
        let refusal =
            |error| Error::invalid(format!("cannot start the threads that read: {error}"));
        self.runtime.as_ref().map_err(refusal)
    }

    /// Runs `work` on this thread. An error from `poll` cancels it.
    pub fn wait<T>(&self, poll: Poll, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut wait = Wait::new();
        self.wait_more(&mut wait, poll, work).inspect(|_| wait.end())
    }

    /// One part of a longer wait.
    pub(super) fn wait_more<T>(
        &self,
        wait: &mut Wait,
        poll: Poll,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let (runtime, mut work) = (self.runtime()?, std::pin::pin!(work));
        loop {
            // `poll` runs signal handlers, which may themselves read, so it is outside `block_on`.
            if let Ok(outcome) = runtime.block_on(async { timeout(POLL_INTERVAL, &mut work).await })
            {
                return outcome;
            }
            wait.note();
            poll()?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::assert_fails;

    #[test]
    fn a_failed_poll_ends_the_wait() {
        let poll = &mut || Err(shardeck_core::Error::Interrupted);
        assert_fails(THREADS.get().wait(poll, std::future::pending::<Result<()>>()), "interrupted");
    }
}
