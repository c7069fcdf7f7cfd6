//! A corpus's documents.

use std::path::PathBuf;

use numpy::{PyArray1, PyReadonlyArray1, PyReadwriteArray1, PyReadwriteArray2, PyUntypedArray};
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use shardeck_core::corpus::Window;
use shardeck_storage::{self as storage, Bytes, Chunk, Ends, Entry, Table};

use super::files::{File, Storage};
use super::memory;
use crate::runtime::{Indices, copy_indices, detached, to_python};

type Array<'py> = Bound<'py, PyUntypedArray>;
/// Where some documents start and stop, and then their tokens.
type Bounds = (u64, u64, u64, u64);

fn bounds_of(Window { documents, tokens }: Window) -> Bounds {
    (documents.start, documents.end, tokens.start, tokens.end)
}

fn window_of(bounds: Bounds) -> Window {
    Window { documents: bounds.0..bounds.1, tokens: bounds.2..bounds.3 }
}

/// The columns of `shardeck._formats.parts.Parts`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Columns {
    path: Vec<PathBuf>,
    format: Vec<PyBackedStr>,
    dtype: Vec<PyBackedStr>,
    tokens: Vec<u64>,
    documents: Vec<Option<u64>>,
    pieces: Vec<u64>,
    size: Vec<u64>,
    checksum: Vec<u32>,
    index_size: Vec<u64>,
    index_checksum: Vec<u32>,
    loss_checksum: Vec<Option<u32>>,
    loss_path: Vec<Option<PathBuf>>,
    loss_header: Vec<u64>,
    /// The number of each one's table.
    table: Vec<Option<usize>>,
    table_offset: Vec<u64>,
}

impl Columns {
    fn entry(&self, at: usize) -> Option<Entry<'_>> {
        Some(Entry {
            path: self.path.get(at)?,
            format: self.format.get(at)?,
            dtype: self.dtype.get(at)?,
            tokens: *self.tokens.get(at)?,
            documents: *self.documents.get(at)?,
            pieces: *self.pieces.get(at)?,
            file: (*self.size.get(at)?, *self.checksum.get(at)?),
            index: (*self.index_size.get(at)?, *self.index_checksum.get(at)?),
            loss_checksum: *self.loss_checksum.get(at)?,
            loss_path: self.loss_path.get(at)?.as_deref(),
            loss_header: *self.loss_header.get(at)?,
            table: *self.table.get(at)?,
            table_offset: *self.table_offset.get(at)?,
        })
    }
}

#[pyclass(frozen, module = "shardeck._core")]
pub struct Corpus(pub(super) storage::Corpus);

#[pymethods]
impl Corpus {
    /// Each of the `tables` is a path, a size and a checksum, and its bytes if it is in memory.
    #[new]
    fn new(
        storage: &Storage,
        columns: Columns,
        tables: Vec<(PathBuf, u64, u32, Option<PyBackedBytes>)>,
        opened: Vec<PyRef<File>>,
    ) -> PyResult<Self> {
        let opened: Vec<_> = opened.iter().map(|file| file.0.clone()).collect();
        let tables = tables.into_iter().map(|(path, size, checksum, bytes)| Ends {
            path,
            facts: (size, checksum),
            in_memory: bytes.map(Bytes::from_owner),
        });
        let entries = (0..).map_while(|at| columns.entry(at));
        storage::Corpus::new(&storage.0, entries, tables, &opened).map(Self).map_err(to_python)
    }

    #[staticmethod]
    fn in_memory(chunks: Vec<(String, Array, Array, i64, Option<Array>)>) -> PyResult<Self> {
        let borrowed = chunks.into_iter().map(|(name, tokens, ends, origin, loss)| {
            let (tokens, ends) = (memory::borrow(&tokens)?, memory::borrow(&ends)?);
            let loss = loss.as_ref().map(memory::borrow).transpose()?;
            Ok(Chunk { name, tokens, ends, origin, loss })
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

    #[getter]
    fn bounds(&self) -> Bounds {
        let (documents, tokens) = self.0.core.bounds();
        bounds_of(Window { documents, tokens })
    }

    fn with_bounds(&self, bounds: Bounds) -> PyResult<Self> {
        let slice = self.0.core.with_bounds(bounds.0..bounds.1, bounds.2..bounds.3);
        Ok(Self(self.0.holding(slice.map_err(to_python)?)))
    }

    fn windows(&self) -> Vec<Bounds> {
        self.0.core.windows().map(bounds_of).collect()
    }

    fn with_windows(&self, windows: Vec<Bounds>) -> PyResult<Self> {
        let windows: Vec<_> = windows.into_iter().map(window_of).collect();
        Ok(Self(self.0.holding(self.0.core.with_windows(&windows).map_err(to_python)?)))
    }

    fn narrowed(&self, py: Python, ranges: Vec<(u64, u64)>) -> PyResult<Vec<Bounds>> {
        let ranges: Vec<_> = ranges.into_iter().map(|(start, stop)| start..stop).collect();
        let windows = self.settle(py, |view| self.0.core.narrowed(view, &ranges))?;
        Ok(windows.into_iter().map(bounds_of).collect())
    }

    /// Writes a selection's rows for these documents, which follow so many tokens.
    fn select(
        &self,
        documents: PyReadonlyArray1<u64>,
        lengths: Option<PyReadonlyArray1<u64>>,
        tokens: u64,
        mut rows: PyReadwriteArray2<u64>,
    ) -> PyResult<()> {
        let (py, documents) = (documents.py(), documents.as_slice()?);
        let (rows, _) = rows.as_slice_mut()?.as_chunks_mut();
        let lengths = lengths.as_ref().map(|lengths| lengths.as_slice()).transpose()?;
        self.settle(py, |view| self.0.core.select(view, documents, lengths, tokens, rows))
    }

    fn with_rows(&self, rows: Array, tokens: u64) -> PyResult<Self> {
        let table = Table::InMemory(memory::borrow(&rows)?.0);
        self.0.with_selection(table, tokens).map(Self).map_err(to_python)
    }

    /// `facts` are the file's size and checksum.
    fn with_saved_rows(
        &self,
        path: PathBuf,
        facts: (u64, u32),
        header: u64,
        tokens: u64,
    ) -> PyResult<Self> {
        let table = Table::Saved { path: &path, facts, header };
        self.0.with_selection(table, tokens).map(Self).map_err(to_python)
    }

    fn origins_from(
        &self,
        py: Python,
        first: u64,
        mut out: PyReadwriteArray1<u64>,
    ) -> PyResult<()> {
        let out = out.as_slice_mut()?;
        self.settle(py, |view| self.0.core.origins_from(view, first, out))
    }

    fn origin(&self, py: Python, document: u64) -> PyResult<(usize, u64)> {
        self.settle(py, |view| self.0.core.origin(view, document))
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

    /// Writes the lengths of the documents from `first` on.
    fn lengths_from(
        &self,
        py: Python,
        first: u64,
        mut out: PyReadwriteArray1<u64>,
    ) -> PyResult<()> {
        let out = out.as_slice_mut()?;
        self.settle(py, |view| self.0.core.lengths_from(view, first, out))
    }

    /// The bytes of some of a part's tokens, or of their loss mask.
    #[pyo3(signature = (part, start, stop, of_mask=false))]
    fn read<'py>(
        &self,
        py: Python<'py>,
        part: usize,
        start: u64,
        stop: u64,
        of_mask: bool,
    ) -> PyResult<Bound<'py, PyArray1<u8>>> {
        memory::array_of(py, detached(py, |poll| self.0.read(part, of_mask, start..stop, poll))?)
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

    fn share_versions(&self, places: Bound<PyArray1<u64>>) -> PyResult<()> {
        memory::leak(places).map(|places| self.0.share_versions(places))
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
