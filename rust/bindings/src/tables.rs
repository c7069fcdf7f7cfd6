//! What outlives an epoch: alias tables, and checks of long arrays.

use std::sync::Arc;

use numpy::PyReadonlyArray1;
use pyo3::prelude::*;
use shardeck_core::{self as core, BlockShuffle, Race, TASK_LEN};

use crate::order::Order;
use crate::runtime::{Indices, copy_indices, detached, to_python};

/// Per-sample weights, ready for draws with replacement.
#[pyclass(frozen, module = "shardeck._core")]
pub struct AliasTable(Arc<core::AliasTable>);

#[pymethods]
impl AliasTable {
    #[new]
    fn new(weights: PyReadonlyArray1<f64>) -> PyResult<Self> {
        let (py, weights) = (weights.py(), weights.as_slice()?);
        Ok(Self(Arc::new(detached(py, |poll| core::AliasTable::new(weights, poll))?)))
    }

    #[staticmethod]
    fn from_columns(columns: PyReadonlyArray1<i64>, capacity: u64) -> PyResult<Self> {
        let table =
            core::AliasTable::from_columns(bytemuck::cast_slice(columns.as_slice()?), capacity);
        Ok(Self(Arc::new(table.map_err(to_python)?)))
    }

    /// The table travels instead of the weights, which would double the memory held.
    fn __reduce__<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<(Bound<'py, PyAny>, (Indices<'py>, u64))> {
        let ((columns, capacity), make) =
            (self.0.columns(), py.get_type::<Self>().getattr("from_columns")?);
        Ok((make, (copy_indices(py, columns)?, capacity)))
    }

    fn draws(&self, size: u64, seed: u64, epoch: u64) -> PyResult<Order> {
        Order::wrap(self.0.draws(size, seed, epoch))
    }
}

#[pyfunction]
pub fn block_total(sizes: PyReadonlyArray1<u64>) -> PyResult<u64> {
    BlockShuffle::total(sizes.as_slice()?).map_err(to_python)
}

#[pyfunction]
pub fn check_race(weights: PyReadonlyArray1<f64>, draws: u64) -> PyResult<()> {
    let (py, weights) = (weights.py(), weights.as_slice()?);
    detached(py, |poll| Race::check(weights, draws, poll))
}

#[pyfunction]
pub fn digest(words: PyReadonlyArray1<u64>) -> PyResult<u64> {
    let (py, words) = (words.py(), words.as_slice()?);
    detached(py, |poll| {
        let mut outcome = Ok(());
        let pieces = words.chunks(TASK_LEN).take_while(|_| {
            outcome = poll();
            outcome.is_ok()
        });
        let digest = core::digest(pieces.flatten().copied());
        outcome.map(|()| digest)
    })
}
