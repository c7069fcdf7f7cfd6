//! One dataset's way to its files.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use shardeck_core::Poll;

use super::bucket;
use super::bucket::settings::Settings;
use super::bucket::url::Url;
use super::threads::THREADS;
use crate::error::{Location, Result};

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// Every file is mapped.
    Maps,
    /// Files are mapped within the process's budget, and the rest are read where they are needed.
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
    pub fn new(
        access: Access,
        options: BTreeMap<String, String>,
        cache: Option<PathBuf>,
    ) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            access,
            settings: Settings::new(options, access == Access::Ranges)?,
            cache,
        }))
    }

    /// The names of the files in a bucket's folder, and those of its folders.
    pub fn list(&self, folder: &Location, poll: Poll) -> Result<(Vec<String>, Vec<String>)> {
        THREADS.get().wait(poll, bucket::list(&Url::parse(folder)?, &self.settings))
    }
}
