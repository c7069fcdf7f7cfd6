//! The dealing of positions to one rank.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use shardeck_core::{self as core, Cut, Layout, Tail};

use crate::runtime::to_python;

pub fn cut_named(name: &str) -> PyResult<Cut> {
    match name {
        "runs" => Ok(Cut::Runs),
        "turns" => Ok(Cut::Turns),
        "turns_then_runs" => Ok(Cut::TurnsThenRuns),
        _ => Err(PyValueError::new_err(format!("unknown cut {name:?}"))),
    }
}

/// One rank's share of the positions from `start` to `size`.
#[pyclass(frozen, module = "shardeck._core")]
pub struct Deal(pub core::Deal);

#[pymethods]
impl Deal {
    #[new]
    fn new(
        size: u64,
        start: u64,
        replicas: u64,
        rank: u64,
        batch_size: u64,
        tail: &str,
        cut: &str,
    ) -> PyResult<Self> {
        let tail = match tail {
            "pad" => Tail::Pad,
            "fill" => Tail::Fill,
            "drop" => Tail::Drop,
            "uneven" => Tail::Uneven,
            "whole" => Tail::Whole,
            _ => return Err(PyValueError::new_err(format!("unknown tail {tail:?}"))),
        };
        let layout = Layout { replicas, rank, batch_size, tail, cut: cut_named(cut)? };
        core::Deal::new(size, start, layout).map(Self).map_err(to_python)
    }

    #[getter]
    fn steps(&self) -> u64 {
        self.0.steps()
    }

    #[getter]
    fn slots(&self) -> u64 {
        self.0.slots()
    }

    #[getter]
    fn real_slots(&self) -> u64 {
        self.0.real_slots()
    }

    #[getter]
    fn padding(&self) -> u64 {
        self.0.padding()
    }

    #[getter]
    fn left_over(&self) -> u64 {
        self.0.left_over()
    }

    fn real_rows(&self, step: u64) -> u64 {
        self.0.real_rows(step)
    }

    fn rows_before_padding(&self, step: u64) -> u64 {
        self.0.rows_before_padding(step)
    }

    fn position_after(&self, steps: u64) -> u64 {
        self.0.position_after(steps)
    }

    fn locate(&self, position: u64) -> PyResult<Vec<(u64, u64)>> {
        self.0.locate(position).map_err(to_python)
    }
}
