//! The process's budget of descriptors, which open files and connections share.
//!
//! It is half of those that were free at the first read. The other half is the program's.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::process::PerProcess;

const MOST_FILES: usize = 4096;
const MOST_REQUESTS: usize = 640;
const MOST_SPARE_CONNECTIONS: usize = 960;
const FEW_FILES: usize = 64;
const LEAST_BUDGET: usize = 16;

pub(super) static DESCRIPTORS: PerProcess<Descriptors> = PerProcess::new(|| {
    let (soft, hard) = limits();
    Descriptors::new(soft, hard, fs::read_dir("/dev/fd").map_or(0, Iterator::count))
});

pub(super) struct Descriptors {
    budget: usize,
    soft_limit: usize,
    /// How many more the hard limit lets files have.
    beyond: usize,
    hosts: AtomicUsize,
}

impl Descriptors {
    fn new(soft_limit: usize, hard_limit: usize, open: usize) -> Self {
        let budget = (soft_limit.saturating_sub(open) / 2).max(LEAST_BUDGET);
        let beyond = hard_limit.saturating_sub(soft_limit).min(MOST_FILES);
        Self { budget, soft_limit, beyond, hosts: 0.into() }
    }

    /// How many may be under way at once.
    pub fn requests(&self) -> usize {
        MOST_REQUESTS.min(self.budget * 5 / 8)
    }

    /// Idle connections to other hosts, while every request goes to one.
    fn spare_connections(&self) -> usize {
        MOST_SPARE_CONNECTIONS.min(self.budget / 4)
    }

    pub fn add_host(&self) {
        self.hosts.fetch_add(1, Relaxed);
    }

    /// It changes seldom, since each change closes the connections.
    pub fn idle_connections_a_host(&self) -> usize {
        let others = self.hosts.load(Relaxed).next_power_of_two() - 1;
        self.spare_connections().checked_div(others).unwrap_or(usize::MAX).min(self.requests())
    }

    fn files_within_limit(&self) -> usize {
        let connections = [0, self.requests(), self.requests() + self.spare_connections()];
        self.budget - connections[self.hosts.load(Relaxed).min(2)]
    }

    /// How many may be kept open.
    pub fn files(&self) -> usize {
        MOST_FILES.min(self.files_within_limit() + self.beyond)
    }

    /// A file to keep beside `kept` others. Where the soft limit is tight, it is moved above that,
    /// so that the program's own descriptors keep the low numbers that `select` needs.
    pub fn placed(&self, file: fs::File, kept: usize) -> fs::File {
        let is_tight = self.files_within_limit() < MOST_FILES;
        if !is_tight || self.beyond == 0 || kept < (self.files() - self.beyond).max(FEW_FILES) {
            return file;
        }
        moved_above(&file, self.soft_limit, self.soft_limit + self.beyond).unwrap_or(file)
    }
}

#[cfg(unix)]
fn limits() -> (usize, usize) {
    let limits = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    [limits.current, limits.maximum].map(|limit| limit.map_or(usize::MAX, |n| n as usize)).into()
}

#[cfg(unix)]
fn moved_above(file: &fs::File, lowest: usize, limit: usize) -> Option<fs::File> {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let (now, current) = (getrlimit(Resource::Nofile), Some(limit as u64));
    if now.current.is_some() && now.current < current {
        setrlimit(Resource::Nofile, Rlimit { current, ..now }).ok()?;
    }
    Some(rustix::io::fcntl_dupfd_cloexec(file, lowest.try_into().ok()?).ok()?.into())
}

#[cfg(not(unix))]
fn limits() -> (usize, usize) {
    (1 << 16, 1 << 16)
}

#[cfg(not(unix))]
fn moved_above(_: &fs::File, _: usize, _: usize) -> Option<fs::File> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_and_connections_take_half_of_what_is_free() {
        for (limit, open) in [(256, 10), (1024, 0), (1024, 600), (65_536, 100)] {
            let descriptors = Descriptors::new(limit, limit, open);
            for others in 0..100 {
                descriptors.add_host();
                let idle = others * descriptors.idle_connections_a_host();
                let all = descriptors.files() + descriptors.requests() + idle;
                assert!(descriptors.files() > 0 && all <= (limit - open) / 2, "{limit} {others}");
            }
        }
    }

    #[test]
    fn the_hard_limit_gives_files_more() {
        let files = |hard| Descriptors::new(1024, hard, 24).files();
        assert_eq!([1024, 2048, usize::MAX].map(files), [500, 1524, MOST_FILES]);
    }
}
