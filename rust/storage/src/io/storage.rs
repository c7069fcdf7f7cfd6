//! One dataset's way to its files.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::FutureExt;
use shardeck_core::Poll;

use super::bucket;
use super::bucket::settings::Settings;
use super::bucket::url::Url;
use super::retries::{Patience, Retries};
use super::threads::THREADS;
use super::waits::Wait;
use crate::error::{Error, Location, Result};

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// Every file is mapped.
    Maps,
    /// A local disk's files are mapped within the process's budget, and the rest are read directly.
    MapsWithinBudget,
    /// Nothing is mapped, and reads run side by side. A URL needs this.
    Ranges,
}

pub struct Storage {
    pub access: Access,
    pub(super) settings: Settings,
    /// The folder that keeps pages of indexes.
    pub(super) cache: Option<PathBuf>,
}

impl Storage {
    /// `login_command` runs `shardeck/_files/aws_login.py`.
    pub fn new(
        access: Access,
        options: BTreeMap<String, String>,
        cache: Option<PathBuf>,
        login_command: Vec<OsString>,
    ) -> Result<Arc<Self>> {
        let variables = (access == Access::Ranges).then(std::env::vars_os).into_iter().flatten();
        let settings = Settings::new(options, variables.collect(), login_command)?;
        Ok(Arc::new(Self { access, settings, cache }))
    }

    /// Only a storage for ranges has read the environment. Another would find no keys there, and
    /// ask the metadata address for some.
    pub(super) fn url<'a>(&self, location: &'a Location) -> Result<Url<'a>> {
        match self.access {
            Access::Ranges => Url::parse(location),
            _ => Err(Error::invalid(
                "a bucket cannot be read beside mapped files: pass mmap=False".into(),
            )),
        }
    }

    pub(crate) fn has_cache(&self) -> bool {
        self.cache.is_some()
    }

    /// Runs work that uses a disk or a mount on this thread, and again while an outage fails it.
    pub fn retrying<T>(&self, poll: Poll, work: impl FnMut() -> Result<T>) -> Result<T> {
        self.retrying_with(Patience::InRun, poll, work)
    }

    /// The same, while files are being opened.
    pub fn retrying_briefly<T>(&self, poll: Poll, work: impl FnMut() -> Result<T>) -> Result<T> {
        self.retrying_with(Patience::OnOpening, poll, work)
    }

    #[inline(always)]
    fn retrying_with<T>(
        &self,
        patience: Patience,
        poll: Poll,
        mut work: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        let mut failing = None;
        loop {
            match work() {
                Err(ref error @ Error::Read { ref location, .. }) => {
                    let first = || {
                        let retries = Retries::new(location, self.settings.retry, patience);
                        (retries, Wait::new())
                    };
                    let (retries, wait) = failing.get_or_insert_with(first);
                    let pause = retries.pause_after_disk(error.clone())?;
                    let pause = async { tokio::time::sleep(pause).map(Ok).await };
                    THREADS.get().wait_more(wait, poll, pause)?;
                }
                outcome => {
                    return outcome.inspect(|_| failing.iter().for_each(|(_, wait)| wait.end()));
                }
            }
        }
    }

    /// The names of the files in a bucket's folder, and those of its folders.
    pub fn list(&self, folder: &Location, poll: Poll) -> Result<(Vec<String>, Vec<String>)> {
        THREADS.get().wait(poll, bucket::list(&self.url(folder)?, &self.settings))
    }
}
