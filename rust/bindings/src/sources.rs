//! The look-up from an index to its source.

use numpy::PyReadonlyArray1;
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
