//! Every way in which reading can fail.

use std::io;
use std::sync::Arc;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Fault {
    Missing,
    Refused,
    Unreachable,
    /// With the system's number for it, if it has one.
    Other(Option<i32>),
}

#[derive(Debug, Clone, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Core(#[from] shardeck_core::Error),
    /// Storage gave no bytes. The cause never holds a secret.
    #[error("{cause}")]
    Read { fault: Fault, cause: String, location: Location },
}

pub type Result<T> = std::result::Result<T, Error>;

/// A local path, or a URL.
pub type Location = Arc<std::path::Path>;

impl Error {
    pub(crate) fn invalid(message: String) -> Self {
        shardeck_core::Error::Invalid(message).into()
    }

    pub(crate) fn changed(location: &Location, how: &str) -> Self {
        Self::invalid(format!(
            "{} has changed since it was first opened, or its manifest saved: {how}",
            location.display()
        ))
    }

    pub fn of_disk(location: &Location, error: &io::Error) -> Self {
        let (fault, cause) = match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => {
                (Fault::Missing, "the file is missing".into())
            }
            io::ErrorKind::PermissionDenied => (Fault::Refused, "permission denied".into()),
            io::ErrorKind::UnexpectedEof => return Self::changed(location, "it is truncated"),
            _ => (Fault::Other(error.raw_os_error()), format!("cannot read the file: {error}")),
        };
        Self::Read { fault, cause, location: location.clone() }
    }
}
