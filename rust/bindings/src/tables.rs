//! What outlives an epoch: alias tables and token budgets.

use std::sync::Arc;

use numpy::PyReadonlyArray1;
use pyo3::prelude::*;
use shardeck_core::{self as core, BlockShuffle, Cost, Race};

use crate::order::Order;
use crate::runtime::{Indices, copy_indices, to_python};

/// Per-sample weights, ready for draws with replacement.
#[pyclass(frozen, module = "shardeck._core")]
pub struct AliasTable(Arc<core::AliasTable>);

#[pymethods]
impl AliasTable {
    #[new]
    fn new(weights: PyReadonlyArray1<f64>) -> PyResult<Self> {
        let (py, weights) = (weights.py(), weights.as_slice()?);
        Ok(Self(Arc::new(py.detach(|| core::AliasTable::new(weights)).map_err(to_python)?)))
    }

    #[staticmethod]
    fn from_parts(columns: PyReadonlyArray1<i64>, capacity: u64) -> PyResult<Self> {
        let table =
            core::AliasTable::from_parts(bytemuck::cast_slice(columns.as_slice()?), capacity);
        Ok(Self(Arc::new(table.map_err(to_python)?)))
    }

    fn parts<'py>(&self, py: Python<'py>) -> PyResult<(Indices<'py>, u64)> {
        let (columns, capacity) = self.0.parts();
        Ok((copy_indices(py, columns)?, capacity))
    }

    fn draws(&self, size: u64, seed: u64, epoch: u64) -> PyResult<Order> {
        Order::wrap(self.0.draws(size, seed, epoch))
    }
}

/// A limit on each batch's tokens.
#[pyclass(frozen, module = "shardeck._core")]
pub struct Budget(core::Budget);

#[pymethods]
impl Budget {
    #[new]
    fn new(max_tokens: u64, padded: bool) -> PyResult<Self> {
        let cost = if padded { Cost::Padded } else { Cost::Sum };
        core::Budget::new(max_tokens, cost).map(Self).map_err(to_python)
    }

    #[getter]
    fn window_len(&self) -> u64 {
        self.0.window_len()
    }

    fn pack<'py>(
        &self,
        indices: PyReadonlyArray1<'py, i64>,
        lengths: PyReadonlyArray1<'py, i64>,
        seed: u64,
        epoch: u64,
        window: u64,
    ) -> PyResult<(Indices<'py>, Vec<u64>)> {
        let (py, indices) = (indices.py(), bytemuck::cast_slice(indices.as_slice()?));
        let batches =
            self.0.pack(indices, lengths.as_slice()?, seed, epoch, window).map_err(to_python)?;
        Ok((copy_indices(py, &batches.indices)?, batches.bounds))
    }
}

#[pyfunction]
pub fn block_total(sizes: PyReadonlyArray1<u64>) -> PyResult<u64> {
    BlockShuffle::total(sizes.as_slice()?).map_err(to_python)
}

#[pyfunction]
pub fn check_race(weights: PyReadonlyArray1<f64>, draws: u64) -> PyResult<()> {
    Race::check(weights.as_slice()?, draws).map_err(to_python)
}

#[pyfunction]
pub fn digest(words: PyReadonlyArray1<u64>) -> PyResult<u64> {
    let (py, words) = (words.py(), words.as_slice()?);
    Ok(py.detach(|| core::digest(words.iter().copied())))
}
