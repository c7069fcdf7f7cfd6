//! The look-up from an index to its source.

use bytemuck::cast_slice;
use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use shardeck_core as core;

use crate::runtime::{Indices, new_indices, to_python};

/// Sources of these sizes, laid end to end.
#[pyclass(frozen, module = "shardeck._core")]
pub struct SourceTable(core::SourceTable);

#[pymethods]
impl SourceTable {
    #[new]
    fn new(sizes: Vec<u64>) -> Self {
        Self(core::SourceTable::new(&sizes))
    }

    fn __getnewargs__(&self) -> (Vec<u64>,) {
        (self.0.starts().windows(2).map(|ends| ends[1] - ends[0]).collect(),)
    }

    /// Each source's first index, and then the total.
    #[getter]
    fn starts(&self) -> &[u64] {
        self.0.starts()
    }

    fn locate(&self, index: u64) -> PyResult<(u64, u64)> {
        self.0.locate(index).map_err(to_python)
    }

    /// Without laps, all are 0.
    fn route(
        &self,
        indices: PyReadonlyArray1<i64>,
        laps: Option<PyReadonlyArray1<i64>>,
    ) -> PyResult<Routed> {
        let laps = laps.as_ref().map_or(Ok(&[][..]), PyReadonlyArray1::as_slice)?;
        let routed = self.0.route(cast_slice(indices.as_slice()?), cast_slice(laps));
        routed.map(Routed).map_err(to_python)
    }

    /// The number of each index's source.
    fn numbers_at<'py>(&self, indices: PyReadonlyArray1<'py, i64>) -> PyResult<Indices<'py>> {
        let (py, indices) = (indices.py(), indices.as_slice()?);
        new_indices(py, indices.len() as u64, |out, _, _| {
            out.iter_mut().zip(indices).try_for_each(|(number, &index)| {
                self.0.locate(index as u64).map(|(source, _)| *number = source)
            })
        })
    }
}

/// A batch, whose every index has been looked up.
#[pyclass(frozen, module = "shardeck._core")]
pub struct Routed(pub core::Routed);

#[pymethods]
impl Routed {
    /// The number of each slot's source.
    fn numbers<'py>(&self, py: Python<'py>) -> Indices<'py> {
        PyArray1::from_iter(py, self.0.sources().into_iter().map(|source| source as i64))
    }

    /// Each source in the batch, with its slots there, its own rows and their laps.
    fn shares<'py>(&self, py: Python<'py>) -> Vec<(usize, Vec<usize>, Indices<'py>, Indices<'py>)> {
        let share = |share: core::Share| {
            let rows = PyArray1::from_iter(py, share.draws.iter().map(|&(row, _)| row as i64));
            let laps = PyArray1::from_iter(py, share.draws.iter().map(|&(_, lap)| lap as i64));
            (share.source, share.slots.to_vec(), rows, laps)
        };
        self.0.shares().map(share).collect()
    }
}
