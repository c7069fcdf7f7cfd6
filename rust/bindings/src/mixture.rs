//! Mixtures, which outlive an epoch.

use std::sync::Arc;

use pyo3::prelude::*;
use shardeck_core as core;

use crate::order::Order;
use crate::runtime::to_python;

/// A blend of sources over a whole run.
#[pyclass(frozen, module = "shardeck._core")]
pub struct Mixture(Arc<core::Mixture>);

#[pymethods]
impl Mixture {
    #[new]
    fn new(
        py: Python,
        sizes: Vec<u64>,
        schedule: Vec<(u64, Vec<f64>)>,
        seed: u64,
    ) -> PyResult<Self> {
        let mixture = py.detach(|| core::Mixture::new(&sizes, &schedule, seed));
        Ok(Self(Arc::new(mixture.map_err(to_python)?)))
    }

    fn epoch(&self, epoch: u64, epoch_size: u64) -> PyResult<Order> {
        Order::wrap(self.0.epoch(epoch, epoch_size))
    }

    fn draws_before(&self, position: u64) -> Vec<u64> {
        self.0.draws_before(position)
    }
}
