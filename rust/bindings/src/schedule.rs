//! Batch schedules, and one job's steps through them.

use pyo3::prelude::*;
use shardeck_core as core;

use crate::deal::{Deal, cut_named};
use crate::runtime::to_python;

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
}
