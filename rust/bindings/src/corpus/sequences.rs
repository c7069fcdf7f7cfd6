//! A corpus's sequences: how they are cut, and which tokens each holds.

use std::collections::BTreeMap;
use std::sync::Arc;

use numpy::{PyArray1, PyArrayMethods, PyReadonlyArray1};
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use shardeck_core::Shuffling;
use shardeck_core::corpus::{
    self as core, Boundaries, LaterLaps, Marks, Overlong, Packing, Progress, Shuffle, Whole,
};
use shardeck_storage as storage;

use super::documents::Corpus;
use crate::order::Order;
use crate::runtime::{detached, to_python};
use crate::sources::Routed;

#[pyclass(frozen, module = "shardeck._core")]
pub struct Sequences(pub(super) Arc<storage::Sequences>);

#[pymethods]
impl Sequences {
    /// `whole` is the documents' lengths, and what to do with those that are too long. `after` is
    /// earlier sequences over the corpus's start, a lap, its order, and how many it has drawn.
    /// `later` is the lap that follows that one, and the seed, source and chunk that order it.
    #[new]
    #[pyo3(signature = (
        corpus, seq_len, seed, isolate_documents, eos, bos, excluded, keep_first_targets=false,
        keep_order=false, best_fit=false, whole=None, pad=0, stop=None, after=None, later=None
    ))]
    #[allow(clippy::too_many_arguments)]
    fn new(
        corpus: &Corpus,
        seq_len: u64,
        seed: Option<u64>,
        isolate_documents: bool,
        eos: Option<i64>,
        bos: Option<i64>,
        excluded: PyReadonlyArray1<u64>,
        keep_first_targets: bool,
        keep_order: bool,
        best_fit: bool,
        whole: Option<(PyReadonlyArray1<u32>, PyBackedStr)>,
        pad: i64,
        stop: Option<i64>,
        after: Option<(PyRef<Self>, u64, PyRef<Order>, u64)>,
        later: Option<(u64, u64, Option<u64>, u64)>,
    ) -> PyResult<Self> {
        let (py, excluded) = (excluded.py(), excluded.to_vec()?);
        let marks = Marks { isolate_documents, keep_first_targets, eos, bos, stop, excluded, pad };
        let shuffle = seed
            .map_or(Shuffle::Nothing, if keep_order { Shuffle::Cuts } else { Shuffle::Documents });
        let packing = match (whole, after) {
            (_, Some((earlier, lap, order, drawn))) => {
                let progress = Progress { lap, order: order.0.clone(), drawn };
                let later = later.map(|(first, seed, source, chunk)| LaterLaps {
                    first,
                    shuffling: Shuffling { seed, source, chunk },
                });
                Packing::After(earlier.0.core.clone(), progress, later)
            }
            (None, _) if best_fit => Packing::BestFit,
            (None, _) => Packing::None,
            (Some((lengths, too_long)), _) => {
                let (lengths, too_long) = (lengths.as_slice()?, overlong(&too_long));
                Packing::Whole(detached(py, |poll| Whole::new(lengths, seq_len, too_long, poll))?)
            }
        };
        let core = core::Sequences::new(corpus.0.core.clone(), seq_len, shuffle, packing, marks);
        Ok(Self(storage::Sequences::new(&corpus.0, core.map_err(to_python)?)))
    }

    #[getter]
    fn count(&self) -> u64 {
        self.0.core.count()
    }

    #[getter]
    fn tokens(&self) -> u64 {
        self.0.core.tokens()
    }

    fn lengths<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyArray1<u32>>> {
        self.0.core.lengths().map(|lengths| PyArray1::from_slice(py, lengths))
    }

    #[staticmethod]
    fn count_in(tokens: u64, seq_len: u64) -> u64 {
        core::Sequences::count_in(tokens, seq_len)
    }

    fn spans(&self, py: Python, index: u64, lap: u64) -> PyResult<Vec<(u64, u64, u64)>> {
        let storage::Sequences { corpus, core, .. } = &*self.0;
        let spans = detached(py, |poll| corpus.settle(poll, |view| core.spans(view, index, lap)))?;
        Ok(spans.iter().map(|span| (span.document, span.start, span.stop)).collect())
    }

    fn holding(&self, py: Python, document: u64, lap: u64) -> PyResult<Vec<(u64, u64)>> {
        let storage::Sequences { corpus, core, .. } = &*self.0;
        let found =
            detached(py, |poll| corpus.settle(poll, |view| core.holding(view, document, lap)))?;
        Ok(found.iter().map(|range| (range.start, range.end)).collect())
    }
}

/// What attention costs in each row of some sequences, whatever their lengths.
#[pyclass(frozen, module = "shardeck._core")]
pub struct AttentionCosts(Vec<Arc<storage::Sequences>>);

#[pymethods]
impl AttentionCosts {
    #[new]
    fn new(sources: Vec<PyRef<Sequences>>) -> Self {
        Self(sources.iter().map(|source| source.0.clone()).collect())
    }

    fn of<'py>(&self, py: Python<'py>, routed: &Routed) -> PyResult<Bound<'py, PyArray1<f64>>> {
        let costs =
            detached(py, |poll| storage::Sequences::attention_costs(&self.0, &routed.0, poll));
        Ok(PyArray1::from_vec(py, costs?))
    }
}

fn overlong(too_long: &str) -> Overlong {
    match too_long {
        "truncate" => Overlong::Truncate,
        "drop" => Overlong::Drop,
        _ => Overlong::Split,
    }
}

/// The rows that whole documents take, given how many there are of each length.
#[pyfunction]
pub fn whole_rows(py: Python, counts: BTreeMap<u32, u64>, seq_len: u64) -> PyResult<u64> {
    detached(py, |_| Whole::count_of(&counts, seq_len))
}

/// The offsets of the documents in rows of positions laid end to end, and the longest's length.
#[pyfunction]
pub fn boundaries<'py>(
    positions: PyReadonlyArray1<'py, i64>,
    row_len: usize,
) -> PyResult<(Bound<'py, PyArray1<i32>>, i32)> {
    let found = Boundaries::new(positions.as_slice()?, row_len).map_err(to_python)?;
    Ok((PyArray1::from_vec(positions.py(), found.offsets), found.longest))
}
