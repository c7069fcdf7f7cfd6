//! Batches of sequences, and the reads that are started ahead of them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use shardeck_core::corpus::{Labels, Row};
use shardeck_storage::{self as storage, source_of};

use super::memory::Fresh;
use super::sequences::Sequences;
use crate::runtime::{detached, to_python};
use crate::sources::Routed;

/// What storage counts, and the items that a map has replaced.
#[pyclass(frozen, module = "shardeck._core")]
pub struct ReadCounts(pub(super) Arc<storage::Counts>, AtomicU64);

#[pymethods]
impl ReadCounts {
    #[new]
    fn new() -> Self {
        Self(Arc::default(), 0.into())
    }

    fn totals(&self) -> (u64, u64, u64, u64) {
        let (requests, bytes, retries) = self.0.totals();
        (requests, bytes, retries, self.1.load(Relaxed))
    }

    fn add_replaced(&self) {
        self.1.fetch_add(1, Relaxed);
    }
}

/// Sets the memory that this process's reads may take.
#[pyfunction]
pub fn set_read_budget(bytes: u64) {
    storage::BUDGET.get().set_limit(bytes);
}

/// How much of it further reads may hold.
#[pyfunction]
pub fn room_for_reads() -> i128 {
    storage::BUDGET.get().room()
}

#[pyclass(frozen, module = "shardeck._core")]
pub struct Ticket(pub(super) Vec<Box<dyn storage::Ticket>>);

#[pymethods]
impl Ticket {
    #[getter]
    fn is_ready(&self) -> bool {
        self.0.iter().all(|ticket| ticket.is_ready())
    }

    #[getter]
    fn was_used(&self) -> bool {
        self.0.iter().any(|ticket| ticket.was_used())
    }
}

/// Sequences of one length, which write their rows into one batch.
#[pyclass(frozen, module = "shardeck._core")]
pub struct SequenceList {
    sources: Vec<Arc<storage::Sequences>>,
    seq_len: usize,
    /// Whether a row also has unshifted labels, or else a loss mask.
    has_labels: bool,
    has_mask: bool,
}

#[pymethods]
impl SequenceList {
    #[new]
    fn new(sources: Vec<PyRef<Sequences>>, has_labels: bool, has_mask: bool) -> PyResult<Self> {
        let sources: Vec<_> = sources.iter().map(|source| source.0.clone()).collect();
        let mut lengths = sources.iter().map(|source| source.core.seq_len());
        let seq_len = lengths.next().filter(|&first| lengths.all(|other| other == first));
        let seq_len = seq_len.ok_or_else(|| PyValueError::new_err("expected one seq_len"))?;
        Ok(Self { sources, seq_len: seq_len as usize, has_labels, has_mask })
    }

    fn will_need(&self, routed: &Routed, counts: Option<&ReadCounts>) -> PyResult<Ticket> {
        let counts = counts.map(|counts| counts.0.clone()).unwrap_or_default();
        let start = |share| source_of(&self.sources, &share)?.will_need(share.draws, &counts);
        routed.0.shares().map(start).collect::<Result<_, _>>().map(Ticket).map_err(to_python)
    }

    /// The inputs, the targets, the positions, and any labels or mask. Each has a row for each
    /// slot, or with `is_item` is the only slot's row.
    fn read<'py>(
        &self,
        py: Python<'py>,
        routed: &Routed,
        counts: Option<&ReadCounts>,
        is_item: bool,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let (slots, len) = (routed.0.slots(), self.seq_len);
        let shape = &[slots, len][usize::from(is_item && slots == 1)..];
        // In one block, which glibc keeps for the next batch. Several it would hand back to the
        // system, and at 32K tokens their fresh pages then take five times as long as the rows.
        let arrays = 3 + usize::from(self.has_labels);
        let mut block = Fresh::<i64>::new(py, &[&[arrays], shape].concat())?;
        let mut mask = self.has_mask.then(|| Fresh::<f32>::new(py, shape)).transpose()?;
        let mut all = block.rows((slots * len).max(1)).map(|array| array.chunks_exact_mut(len));
        let [inputs, targets, positions, unshifted] =
            [(); 4].map(|()| all.next().into_iter().flatten());
        let mut labels = (unshifted.map(Labels::Unshifted))
            .chain(mask.iter_mut().flat_map(|out| out.rows(len).map(Labels::Mask)));
        let mut rows: Vec<_> = (inputs.zip(targets).zip(positions))
            .map(|((inputs, targets), positions)| {
                let labels = labels.next().unwrap_or(Labels::None);
                Some(Row { inputs, targets, positions, labels })
            })
            .collect();
        let counts = counts.map(|counts| &counts.0);
        detached(py, |poll| {
            routed.0.shares().try_for_each(|share| {
                let own = share.slots.iter().filter_map(|&slot| rows[slot].take());
                source_of(&self.sources, &share)?.fill(share.draws, own, counts, poll)
            })
        })?;
        let block = block.into_any();
        (0..arrays).map(|at| block.get_item(at)).chain(mask.map(|it| Ok(it.into_any()))).collect()
    }
}
