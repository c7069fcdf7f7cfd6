//! Batch schedules, and one job's steps through them.

use numpy::PyReadonlyArray1;
use pyo3::prelude::*;
use shardeck_core as core;

use crate::deal::{Deal, cut_named};
use crate::runtime::{Indices, copy_indices, detached_if_long, to_python};

/// The global batch size of every update.
#[pyclass(frozen, module = "shardeck._core")]
pub struct Schedule(core::Schedule);

#[pymethods]
impl Schedule {
    #[new]
    fn new(entries: Vec<(u64, u64)>) -> PyResult<Self> {
        core::Schedule::new(&entries).map(Self).map_err(to_python)
    }

    fn samples_before(&self, update: u64) -> PyResult<u64> {
        self.0.samples_before(update).map_err(to_python)
    }

    fn update_at(&self, position: u64) -> u64 {
        self.0.update_at(position)
    }
}

/// One job's steps through a run.
#[pyclass(frozen, module = "shardeck._core")]
pub struct Timetable(core::Timetable);

#[pymethods]
impl Timetable {
    #[new]
    fn new(
        schedule: &Schedule,
        num_updates: u64,
        skips: Vec<(u64, u64)>,
        replicas: u64,
        batch_size: Option<u64>,
    ) -> PyResult<Self> {
        let skips: Vec<_> = skips.into_iter().map(|(start, stop)| start..stop).collect();
        let table = core::Timetable::new(&schedule.0, num_updates, &skips, replicas, batch_size);
        table.map(Self).map_err(to_python)
    }

    #[getter]
    fn steps(&self) -> u64 {
        self.0.steps()
    }

    fn step(&self, step: u64) -> PyResult<(u64, u64, u64)> {
        let core::Step { update, batch, accumulation } = self.0.step(step).map_err(to_python)?;
        Ok((update, batch, accumulation))
    }

    fn position_after(&self, step: u64) -> PyResult<u64> {
        self.0.position_after(step).map_err(to_python)
    }

    fn step_at(&self, position: u64) -> u64 {
        self.0.step_at(position)
    }

    fn check_from(&self, step: u64) -> PyResult<()> {
        self.0.check_from(step).map_err(to_python)
    }

    fn deal(&self, step: u64, rank: u64, cut: &str) -> PyResult<(Deal, u64)> {
        let (deal, inner) = self.0.deal(step, rank, cut_named(cut)?).map_err(to_python)?;
        Ok((Deal(deal), inner))
    }

    fn pool(&self, step: u64, rank: u64) -> PyResult<Pool> {
        self.0.pool(step, rank).map(Pool).map_err(to_python)
    }
}

/// The ranks that balance an update's rows among themselves.
#[pyclass(frozen, module = "shardeck._core")]
pub struct Pool(core::Pool);

#[pymethods]
impl Pool {
    /// The first, and the one after the last.
    #[getter]
    fn ranks(&self) -> (u64, u64) {
        (self.0.ranks.start, self.0.ranks.end)
    }

    fn positions<'py>(&self, py: Python<'py>) -> PyResult<Indices<'py>> {
        copy_indices(py, &self.0.positions())
    }

    fn deal<'py>(&self, costs: PyReadonlyArray1<'py, f64>) -> PyResult<Indices<'py>> {
        let (py, costs) = (costs.py(), costs.as_slice()?);
        copy_indices(py, &detached_if_long(py, costs.len(), || self.0.deal(costs))?)
    }
}
