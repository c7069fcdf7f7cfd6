//! Storage, and the files that it opens.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use shardeck_storage::{self as storage, Access, Content, Error};

use crate::runtime::{detached, to_python};

#[pyclass(frozen, module = "shardeck._core")]
pub struct Storage(pub Arc<storage::Storage>);

#[pymethods]
impl Storage {
    #[new]
    fn new(
        mmap: Option<bool>,
        options: BTreeMap<String, String>,
        cache: Option<PathBuf>,
        login_command: Vec<OsString>,
    ) -> PyResult<Self> {
        let access = match mmap {
            None => Access::MapsWithinBudget,
            Some(true) => Access::Maps,
            Some(false) => Access::Ranges,
        };
        storage::Storage::new(access, options, cache, login_command).map(Self).map_err(to_python)
    }

    fn open(&self, py: Python, path: PathBuf, is_index: bool, ahead: u64) -> PyResult<Opened> {
        let content = if is_index { Content::Index } else { Content::Data };
        detached(py, |poll| storage::Opened::new(&self.0, path.into(), content, ahead, poll))
            .map(Opened)
    }

    /// Calls `look(path)`, and again while it fails as a mount does in an outage.
    fn retrying(&self, py: Python, look: Py<PyAny>, path: Py<PyAny>) -> PyResult<Py<PyAny>> {
        let location = path.extract::<PathBuf>(py)?.into();
        let attempt = |py: Python| match look.call1(py, (&path,)) {
            Err(error) => match error.value(py).getattr("errno").and_then(|n| n.extract()) {
                Ok(number) => Err(Error::of_disk(&location, &io::Error::from_raw_os_error(number))),
                Err(_) => Ok(Err(error)),
            },
            found => Ok(found),
        };
        detached(py, |poll| self.0.retrying_briefly(poll, || Python::attach(attempt)))?
    }

    /// The names of the files in a bucket's folder, and those of its folders.
    fn entries(&self, py: Python, folder: PathBuf) -> PyResult<(Vec<String>, Vec<String>)> {
        detached(py, |poll| self.0.list(&folder.into(), poll))
    }
}

/// A file that has been checked, and perhaps mapped. It keeps no descriptor open.
#[pyclass(frozen, module = "shardeck._core")]
pub struct File(pub Arc<storage::File>);

/// A file while its format is being read.
#[pyclass(frozen, module = "shardeck._core")]
pub struct Opened(pub(super) storage::Opened);

#[pymethods]
impl Opened {
    #[getter]
    fn file(&self) -> File {
        File(self.0.file.clone())
    }

    #[getter]
    fn size(&self) -> u64 {
        self.0.file.size
    }

    #[getter]
    fn checksum(&self) -> u32 {
        self.0.file.checksum
    }

    #[getter]
    fn head(&self) -> &[u8] {
        self.0.head()
    }

    #[getter]
    fn identity(&self) -> Option<(u64, u64)> {
        self.0.identity()
    }

    fn read<'py>(&self, py: Python<'py>, start: u64, stop: u64) -> PyResult<Bound<'py, PyBytes>> {
        let bytes = detached(py, |poll| self.0.read(start..stop.max(start), poll))?;
        Ok(PyBytes::new(py, &bytes))
    }
}
