//! Batches of sequences, and the reads that are started ahead of them.

use std::sync::Arc;

use numpy::{PyArrayDyn, PyArrayMethods};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use shardeck_core::Share;
use shardeck_core::corpus::{Labels, Row};
use shardeck_storage as storage;

use super::sequences::Sequences;
use crate::runtime::{detached, to_python};
use crate::sources::Routed;

type Out<'py, T> = Bound<'py, PyArrayDyn<T>>;

#[pyclass(frozen, module = "shardeck._core")]
pub struct ReadCounts(Arc<storage::Counts>);

#[pymethods]
impl ReadCounts {
    #[new]
    fn new() -> Self {
        Self(Arc::default())
    }

    fn totals(&self) -> (u64, u64, u64) {
        self.0.totals()
    }
}

#[pyclass(frozen, module = "shardeck._core")]
pub struct Ticket(Vec<storage::Ticket>);

#[pymethods]
impl Ticket {
    #[getter]
    fn is_ready(&self) -> bool {
        self.0.iter().all(storage::Ticket::is_ready)
    }

    #[getter]
    fn was_used(&self) -> bool {
        self.0.iter().any(storage::Ticket::was_used)
    }
}

/// Sequences of one length, which write their rows into one batch.
#[pyclass(frozen, module = "shardeck._core")]
pub struct SequenceList {
    sources: Vec<Arc<storage::Sequences>>,
    seq_len: usize,
}

impl SequenceList {
    fn source_of(&self, share: &Share) -> storage::Result<&Arc<storage::Sequences>> {
        let unknown = || shardeck_core::Error::Invalid(format!("no source {}", share.source));
        Ok(self.sources.get(share.source).ok_or_else(unknown)?)
    }
}

#[pymethods]
impl SequenceList {
    #[new]
    fn new(sources: Vec<PyRef<Sequences>>) -> PyResult<Self> {
        let sources: Vec<_> = sources.iter().map(|source| source.0.clone()).collect();
        let mut lengths = sources.iter().map(|source| source.core.seq_len());
        let seq_len = lengths.next().filter(|&first| lengths.all(|other| other == first));
        let seq_len = seq_len.ok_or_else(|| PyValueError::new_err("expected one seq_len"))?;
        Ok(Self { sources, seq_len: seq_len as usize })
    }

    fn will_need(&self, routed: &Routed, counts: Option<&ReadCounts>) -> PyResult<Ticket> {
        let counts = counts.map(|counts| counts.0.clone()).unwrap_or_default();
        let start = |share| self.source_of(&share)?.will_need(share.draws, &counts);
        routed.0.shares().map(start).collect::<Result<_, _>>().map(Ticket).map_err(to_python)
    }

    /// Writes a row of each array for each slot.
    #[pyo3(signature = (routed, counts, inputs, targets, positions, unshifted=None, mask=None))]
    #[allow(clippy::too_many_arguments)]
    fn fill(
        &self,
        routed: &Routed,
        counts: Option<&ReadCounts>,
        inputs: Out<i64>,
        targets: Out<i64>,
        positions: Out<i64>,
        unshifted: Option<Out<i64>>,
        mask: Option<Out<f32>>,
    ) -> PyResult<()> {
        let (py, count, len) = (inputs.py(), routed.0.slots(), self.seq_len);
        let (mut inputs, mut targets) = (inputs.try_readwrite()?, targets.try_readwrite()?);
        let mut positions = positions.try_readwrite()?;
        let mut unshifted = unshifted.map(|array| array.try_readwrite()).transpose()?;
        let mut mask = mask.map(|array| array.try_readwrite()).transpose()?;
        let mut labels: Box<dyn Iterator<Item = Labels> + Send> = match (&mut unshifted, &mut mask)
        {
            (Some(out), _) => {
                Box::new(rows(out.as_slice_mut()?, count, len)?.map(Labels::Unshifted))
            }
            (_, Some(out)) => Box::new(rows(out.as_slice_mut()?, count, len)?.map(Labels::Mask)),
            _ => Box::new(std::iter::empty()),
        };
        let mut rows: Vec<_> = rows(inputs.as_slice_mut()?, count, len)?
            .zip(rows(targets.as_slice_mut()?, count, len)?)
            .zip(rows(positions.as_slice_mut()?, count, len)?)
            .map(|((inputs, targets), positions)| {
                Some(Row {
                    inputs,
                    targets,
                    positions,
                    labels: labels.next().unwrap_or(Labels::None),
                })
            })
            .collect();
        let counts = counts.map(|counts| &counts.0);
        detached(py, |poll| {
            routed.0.shares().try_for_each(|share| {
                let own = share.slots.iter().filter_map(|&slot| rows[slot].take());
                self.source_of(&share)?.fill(share.draws, own, counts, poll)
            })
        })
    }
}

fn rows<T>(out: &mut [T], count: usize, len: usize) -> PyResult<std::slice::ChunksExactMut<'_, T>> {
    if Some(out.len()) != count.checked_mul(len) {
        return Err(PyValueError::new_err(format!("expected {count} rows of {len}")));
    }
    Ok(out.chunks_exact_mut(len))
}
