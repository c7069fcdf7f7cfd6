//! One Python class for every kind of order.

use std::sync::Arc;

use numpy::PyReadonlyArray1;
use pyo3::prelude::*;
use shardeck_core::{
    self as core, BlockShuffle, Chunked, Laps, Permutation, Progression, Race, Repeated,
    Sequential, ShuffledLaps, Shuffling,
};

use crate::deal::Deal;
use crate::runtime::{Indices, copy_indices, detached, new_indices, to_python};

/// One epoch's map from positions to indices.
#[pyclass(frozen, module = "shardeck._core")]
pub struct Order(pub Arc<dyn core::Order>);

impl Order {
    pub fn wrap(order: core::Result<impl core::Order + 'static>) -> PyResult<Self> {
        Ok(Self(Arc::new(order.map_err(to_python)?)))
    }
}

#[pymethods]
impl Order {
    #[staticmethod]
    fn sequential(n: u64) -> PyResult<Self> {
        Self::wrap(Sequential::new(n))
    }

    #[staticmethod]
    fn permutation(n: u64, seed: u64, epoch: u64) -> PyResult<Self> {
        Self::wrap(Permutation::new(n, seed, epoch))
    }

    #[staticmethod]
    fn inverse_permutation(n: u64, seed: u64, epoch: u64) -> PyResult<Self> {
        Self::wrap(Permutation::new(n, seed, epoch).map(|permutation| permutation.inverse()))
    }

    /// One shuffled lap over a dataset, or over a mixture's source that has no order of its own.
    #[staticmethod]
    fn lap(n: u64, seed: u64, source: Option<u64>, chunk: u64, lap: u64) -> PyResult<Self> {
        match (source, chunk) {
            (None, 1) => Self::permutation(n, seed, lap),
            (Some(id), 1) => ShuffledLaps::new(n, seed, id).order(lap).map(Self).map_err(to_python),
            _ => Self::wrap(Chunked::new(n, Shuffling { seed, source, chunk }, lap)),
        }
    }

    #[staticmethod]
    fn blocks(
        sizes: PyReadonlyArray1<u64>,
        open_blocks: u64,
        lanes: u64,
        seed: u64,
        epoch: u64,
    ) -> PyResult<Self> {
        let (py, sizes) = (sizes.py(), sizes.as_slice()?);
        Self::wrap(Ok(detached(py, |poll| {
            BlockShuffle::with_polls(sizes, open_blocks, lanes, seed, epoch, poll)
        })?))
    }

    #[staticmethod]
    fn race(weights: PyReadonlyArray1<f64>, draws: u64, seed: u64, epoch: u64) -> PyResult<Self> {
        let (py, weights) = (weights.py(), weights.as_slice()?);
        Ok(Self(Arc::new(detached(py, |poll| Race::new(weights, draws, seed, epoch, poll))?)))
    }

    fn repeated(&self, repeats: u64, size: u64) -> PyResult<Self> {
        Self::wrap(Repeated::new(self.0.clone(), repeats, size))
    }

    fn at(&self, position: u64) -> PyResult<u64> {
        core::index_at(&*self.0, position).map_err(to_python)
    }

    fn slice<'py>(
        &self,
        py: Python<'py>,
        start: u64,
        step: i64,
        count: u64,
    ) -> PyResult<Indices<'py>> {
        let positions = Progression { start, step };
        new_indices(py, count, |out, threads, poll| {
            core::fill(&*self.0, &positions, out, threads, poll)
        })
    }

    fn take<'py>(&self, positions: PyReadonlyArray1<'py, u64>) -> PyResult<Indices<'py>> {
        let (py, positions) = (positions.py(), positions.as_slice()?);
        new_indices(py, positions.len() as u64, |out, threads, poll| {
            out.copy_from_slice(positions);
            core::replace(&*self.0, out, threads, poll)
        })
    }

    fn laps<'py>(&self, positions: PyReadonlyArray1<'py, u64>) -> PyResult<Option<Indices<'py>>> {
        let (py, positions) = (positions.py(), positions.as_slice()?);
        let laps = || {
            new_indices(py, positions.len() as u64, |out, _, poll| {
                out.copy_from_slice(positions);
                core::replace_by_laps(&*self.0, out, poll)
            })
        };
        self.0.has_laps().then(laps).transpose()
    }

    fn dealt<'py>(
        &self,
        py: Python<'py>,
        deal: &Deal,
        first: u64,
        count: u64,
    ) -> PyResult<Indices<'py>> {
        new_indices(py, count, |out, threads, poll| {
            core::fill_dealt(&*self.0, &deal.0, first, out, threads, poll)
        })
    }

    fn positions_of<'py>(&self, py: Python<'py>, index: u64) -> PyResult<Indices<'py>> {
        copy_indices(py, &detached(py, |poll| self.0.positions_of(index, poll))?)
    }
}

#[pyfunction]
#[pyo3(signature = (seed, epoch, positions, stream = 0))]
pub fn sample_seeds<'py>(
    seed: u64,
    epoch: u64,
    positions: PyReadonlyArray1<'py, u64>,
    stream: u64,
) -> PyResult<Indices<'py>> {
    let (py, positions) = (positions.py(), positions.as_slice()?);
    new_indices(py, positions.len() as u64, |out, _, _| {
        out.copy_from_slice(positions);
        core::sample_seeds(seed, epoch, stream, out);
        Ok(())
    })
}
