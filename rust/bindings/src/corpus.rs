//! Corpora and their sequences.

mod memory;

use numpy::{PyArray1, PyArrayDyn, PyArrayMethods, PyReadonlyArray1, PyUntypedArray};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use shardeck_core::corpus::{self as core, Boundaries, Labels, Marks, Row};

use crate::runtime::{Indices, detached, new_indices, to_python};
use memory::{bytes_of, integers_of};

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Corpus>()?;
    module.add_class::<Sequences>()?;
    module.add_function(wrap_pyfunction!(boundaries, module)?)?;
    module.add_function(wrap_pyfunction!(memory::expect_random_reads, module)?)?;
    module.add_function(wrap_pyfunction!(memory::map_file, module)?)
}

type Array<'py> = Bound<'py, PyUntypedArray>;
type Out<'py, T> = Bound<'py, PyArrayDyn<T>>;

/// The attributes of `shardeck._corpus.parts.Part`.
#[derive(FromPyObject)]
struct Part<'py> {
    label: String,
    tokens: Array<'py>,
    pieces: u64,
    ends: Array<'py>,
    origin: i64,
    shift: u32,
    lengths: Option<Array<'py>>,
    groups: Option<Array<'py>>,
    loss: Option<Array<'py>>,
}

impl Part<'_> {
    fn borrow(self) -> PyResult<core::Part> {
        Ok(core::Part {
            name: self.label,
            tokens: integers_of(&self.tokens)?,
            pieces: self.pieces,
            ends: integers_of(&self.ends)?,
            origin: self.origin,
            shift: self.shift,
            lengths: self.lengths.as_ref().map(integers_of).transpose()?,
            groups: self.groups.as_ref().map(integers_of).transpose()?,
            loss: self.loss.as_ref().map(bytes_of).transpose()?,
        })
    }
}

#[pyclass(frozen, module = "shardeck._core")]
struct Corpus(core::Corpus);

#[pymethods]
impl Corpus {
    #[new]
    fn new(py: Python, parts: Vec<Part>, indexed: bool) -> PyResult<Self> {
        let parts = parts.into_iter().map(Part::borrow).collect::<PyResult<_>>()?;
        py.detach(|| core::Corpus::new(parts, indexed)).map(Self).map_err(to_python)
    }

    #[getter]
    fn documents(&self) -> u64 {
        self.0.documents()
    }

    #[getter]
    fn tokens(&self) -> u64 {
        self.0.tokens()
    }

    fn slice(&self, start: u64, stop: u64) -> PyResult<Self> {
        self.0.slice(start, stop).map(Self).map_err(to_python)
    }

    fn locate(&self, document: u64) -> PyResult<(usize, u64, u64)> {
        let (part, tokens) = self.0.locate(document).map_err(to_python)?;
        Ok((part, tokens.start, tokens.end))
    }

    fn lengths<'py>(&self, documents: PyReadonlyArray1<'py, u64>) -> PyResult<Indices<'py>> {
        let (py, documents) = (documents.py(), documents.as_slice()?);
        new_indices(py, documents.len() as u64, |out, _, _| {
            out.iter_mut().zip(documents).try_for_each(|(length, &document)| {
                self.0.locate(document).map(|(_, tokens)| *length = tokens.end - tokens.start)
            })
        })
    }

    fn fingerprint(&self, py: Python) -> PyResult<u64> {
        py.detach(|| self.0.fingerprint()).map_err(to_python)
    }
}

#[pyclass(frozen, module = "shardeck._core")]
struct Sequences(core::Sequences);

#[pymethods]
impl Sequences {
    #[new]
    #[pyo3(signature = (
        corpus, seq_len, seed, isolate_documents, eos, bos, excluded, keep_first_targets=false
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
    ) -> PyResult<Self> {
        let excluded = excluded.to_vec()?;
        let marks = Marks { isolate_documents, keep_first_targets, eos, bos, excluded };
        core::Sequences::new(corpus.0.clone(), seq_len, seed, marks).map(Self).map_err(to_python)
    }

    #[getter]
    fn count(&self) -> u64 {
        self.0.count()
    }

    fn spans(&self, index: u64, lap: u64) -> PyResult<Vec<(u64, u64, u64)>> {
        let spans = self.0.spans(index, lap).map_err(to_python)?;
        Ok(spans.iter().map(|span| (span.document, span.start, span.stop)).collect())
    }

    fn holding(&self, document: u64, lap: u64) -> PyResult<Vec<(u64, u64)>> {
        let ranges = self.0.holding(document, lap).map_err(to_python)?;
        Ok(ranges.iter().map(|range| (range.start, range.end)).collect())
    }

    /// Writes a row of each array for each (index, lap): the rows that `slots` marks, or else all.
    #[pyo3(signature = (draws, inputs, targets, positions, unshifted=None, mask=None, slots=None))]
    #[allow(clippy::too_many_arguments)]
    fn fill(
        &self,
        draws: Vec<(u64, u64)>,
        inputs: Out<i64>,
        targets: Out<i64>,
        positions: Out<i64>,
        unshifted: Option<Out<i64>>,
        mask: Option<Out<f32>>,
        slots: Option<Vec<bool>>,
    ) -> PyResult<()> {
        let (py, len) = (inputs.py(), self.0.seq_len() as usize);
        let (mut inputs, mut targets) = (inputs.try_readwrite()?, targets.try_readwrite()?);
        let mut positions = positions.try_readwrite()?;
        let mut unshifted = unshifted.map(|array| array.try_readwrite()).transpose()?;
        let mut mask = mask.map(|array| array.try_readwrite()).transpose()?;
        let slots = slots.unwrap_or_else(|| vec![true; draws.len()]);
        if slots.iter().filter(|&&is_own| is_own).count() != draws.len() {
            return Err(PyValueError::new_err(format!("expected {} slots", draws.len())));
        }
        let count = slots.len();
        let mut labels: Box<dyn Iterator<Item = Labels> + Send> = match (&mut unshifted, &mut mask)
        {
            (Some(out), _) => {
                Box::new(rows(out.as_slice_mut()?, count, len)?.map(Labels::Unshifted))
            }
            (_, Some(out)) => Box::new(rows(out.as_slice_mut()?, count, len)?.map(Labels::Mask)),
            _ => Box::new(std::iter::empty()),
        };
        let rows = rows(inputs.as_slice_mut()?, count, len)?
            .zip(rows(targets.as_slice_mut()?, count, len)?)
            .zip(rows(positions.as_slice_mut()?, count, len)?)
            .map(|((inputs, targets), positions)| Row {
                inputs,
                targets,
                positions,
                labels: labels.next().unwrap_or(Labels::None),
            })
            .zip(slots)
            .filter_map(|(row, is_own)| is_own.then_some(row));
        detached(py, |poll| self.0.fill(&draws, rows, poll))
    }
}

/// The offsets of the documents in rows of positions laid end to end, and the longest's length.
#[pyfunction]
fn boundaries<'py>(
    positions: PyReadonlyArray1<'py, i64>,
    row_len: usize,
) -> PyResult<(Bound<'py, PyArray1<i32>>, i32)> {
    let found = Boundaries::new(positions.as_slice()?, row_len).map_err(to_python)?;
    Ok((PyArray1::from_vec(positions.py(), found.offsets), found.longest))
}

fn rows<T>(out: &mut [T], count: usize, len: usize) -> PyResult<std::slice::ChunksExactMut<'_, T>> {
    if Some(out.len()) != count.checked_mul(len) {
        return Err(PyValueError::new_err(format!("expected {count} rows of {len}")));
    }
    Ok(out.chunks_exact_mut(len))
}
