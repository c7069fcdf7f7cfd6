//! Corpora.

mod files;
mod memory;
mod sequences;

use std::path::PathBuf;

use numpy::{PyArray1, PyReadonlyArray1, PyUntypedArray};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use shardeck_storage::{self as storage, Entry};

use crate::runtime::{Indices, copy_indices, detached, to_python};
use files::{File, Storage};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Corpus>()?;
    module.add_class::<File>()?;
    module.add_class::<files::Opened>()?;
    module.add_class::<Storage>()?;
    module.add_class::<sequences::ReadCounts>()?;
    module.add_class::<sequences::Sequences>()?;
    module.add_class::<sequences::Ticket>()?;
    module.add_function(wrap_pyfunction!(sequences::boundaries, module)?)
}

type Array<'py> = Bound<'py, PyUntypedArray>;

/// The columns of `shardeck._corpus.parts.Parts`.
#[derive(FromPyObject)]
struct Columns(
    Vec<PathBuf>,
    Vec<PyBackedStr>,
    Vec<PyBackedStr>,
    Vec<u64>,
    Vec<Option<u64>>,
    Vec<u64>,
    Vec<u64>,
    Vec<u32>,
    Vec<u64>,
    Vec<u32>,
    Vec<Option<u32>>,
);

impl Columns {
    fn entry(&self, at: usize) -> Option<Entry<'_>> {
        Some(Entry {
            path: self.0.get(at)?,
            format: self.1.get(at)?,
            dtype: self.2.get(at)?,
            tokens: *self.3.get(at)?,
            documents: *self.4.get(at)?,
            pieces: *self.5.get(at)?,
            file: (*self.6.get(at)?, *self.7.get(at)?),
            index: (*self.8.get(at)?, *self.9.get(at)?),
            loss_checksum: *self.10.get(at)?,
        })
    }
}

#[pyclass(frozen, module = "shardeck._core")]
struct Corpus(storage::Corpus);

#[pymethods]
impl Corpus {
    #[new]
    fn new(storage: &Storage, columns: Columns, opened: Vec<PyRef<File>>) -> PyResult<Self> {
        let opened: Vec<_> = opened.iter().map(|file| file.0.clone()).collect();
        storage::Corpus::new(&storage.0, (0..).map_while(|at| columns.entry(at)), &opened)
            .map(Self)
            .map_err(to_python)
    }

    /// Each part is its name, its tokens, where its documents end, and what to take from those ends.
    #[staticmethod]
    fn in_memory(parts: Vec<(String, Array, Array, i64)>) -> PyResult<Self> {
        let borrowed = parts.into_iter().map(|(name, tokens, ends, origin)| {
            Ok((name, memory::borrow(&tokens)?, memory::borrow(&ends)?, origin))
        });
        storage::Corpus::in_memory(borrowed.collect::<PyResult<_>>()?).map(Self).map_err(to_python)
    }

    #[getter]
    fn documents(&self) -> u64 {
        self.0.core.documents()
    }

    #[getter]
    fn tokens(&self) -> u64 {
        self.0.core.tokens()
    }

    /// Where its documents start and stop among those of all the parts, and then its tokens.
    #[getter]
    fn bounds(&self) -> (u64, u64, u64, u64) {
        let (documents, tokens) = self.0.core.bounds();
        (documents.start, documents.end, tokens.start, tokens.end)
    }

    fn with_bounds(&self, bounds: (u64, u64, u64, u64)) -> PyResult<Self> {
        let slice = self.0.core.with_bounds(bounds.0..bounds.1, bounds.2..bounds.3);
        Ok(Self(self.0.holding(slice.map_err(to_python)?)))
    }

    fn stretches(&self) -> Vec<(usize, u64, u64)> {
        self.0.core.stretches().map(|(part, tokens)| (part, tokens.start, tokens.end)).collect()
    }

    fn slice(&self, py: Python, start: u64, stop: u64) -> PyResult<Self> {
        let slice = self.settle(py, |view| self.0.core.slice(view, start, stop))?;
        Ok(Self(self.0.holding(slice)))
    }

    fn check_small_indexes(&self, py: Python) -> PyResult<()> {
        self.settle(py, |view| self.0.core.check_small_indexes(view))
    }

    fn locate(&self, py: Python, document: u64) -> PyResult<(usize, u64, u64)> {
        let (part, tokens) = self.settle(py, |view| self.0.core.locate(view, document))?;
        Ok((part, tokens.start, tokens.end))
    }

    fn lengths<'py>(&self, documents: PyReadonlyArray1<'py, u64>) -> PyResult<Indices<'py>> {
        let (py, documents) = (documents.py(), documents.as_slice()?);
        let mut lengths = vec![0; documents.len()];
        self.settle(py, |view| self.0.core.lengths(view, documents, &mut lengths))?;
        copy_indices(py, &lengths)
    }

    /// The bytes of some of a part's tokens.
    fn read<'py>(
        &self,
        py: Python<'py>,
        part: usize,
        start: u64,
        stop: u64,
    ) -> PyResult<Bound<'py, PyArray1<u8>>> {
        memory::array_of(py, detached(py, |poll| self.0.tokens(part, start..stop, poll))?)
    }

    fn fingerprint(&self, py: Python) -> PyResult<u64> {
        self.settle(py, |view| self.0.core.fingerprint(view))
    }

    fn versions(&self) -> Vec<u64> {
        self.0.versions()
    }

    fn expect_versions(&self, versions: Vec<u64>, is_same_machine: bool) {
        self.0.expect_versions(&versions, is_same_machine);
    }

    fn expect_random_reads(&self) {
        self.0.expect_random_reads();
    }
}

impl Corpus {
    fn settle<T: Send>(
        &self,
        py: Python,
        work: impl Send + FnMut(&storage::View) -> shardeck_core::Result<T>,
    ) -> PyResult<T> {
        detached(py, |poll| self.0.settle(poll, work))
    }
}
