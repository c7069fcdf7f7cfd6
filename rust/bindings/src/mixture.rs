//! Mixtures, which outlive an epoch.

use std::collections::HashMap;
use std::sync::Arc;

use pyo3::prelude::*;
use shardeck_core::{
    self as core, CallerError, ChunkedLaps, DroppedLaps, EpochLaps, Error, Laps, ShuffledLaps,
    Shuffling, Source,
};

use crate::order::Order;
use crate::runtime::to_python;

/// What stands in place of a source's default laps.
#[derive(FromPyObject)]
enum OwnLaps {
    Dropped(String),
    /// An epoch's size, whether it is shuffled, and a function from an epoch to its `Order`.
    Epochs(u64, bool, Py<PyAny>),
}

impl OwnLaps {
    fn boxed(self) -> Box<dyn Laps> {
        match self {
            Self::Dropped(name) => Box::new(DroppedLaps { name }),
            Self::Epochs(size, shuffled, build) => {
                Box::new(EpochLaps::new(size, shuffled, move |lap| call(&build, lap)))
            }
        }
    }
}

fn call(build: &Py<PyAny>, lap: u64) -> core::Result<Arc<dyn core::Order>> {
    Python::attach(|py| Ok(build.bind(py).call1((lap,))?.cast_into::<Order>()?.get().0.clone()))
        .map_err(|raised: PyErr| Error::Caller(CallerError(Arc::new(raised))))
}

/// A blend of sources over a whole run.
#[pyclass(frozen, module = "shardeck._core")]
pub struct Mixture(Arc<core::Mixture>);

#[pymethods]
impl Mixture {
    /// `starts` gives each source's first index; by default they lie end to end.
    #[new]
    #[pyo3(signature = (sizes, schedule, seed, starts = None, own_laps = None, chunk = 1))]
    fn new(
        py: Python,
        sizes: Vec<u64>,
        schedule: Vec<(u64, Vec<f64>)>,
        seed: u64,
        starts: Option<Vec<u64>>,
        own_laps: Option<HashMap<usize, OwnLaps>>,
        chunk: u64,
    ) -> PyResult<Self> {
        let (starts, mut own_laps, mut end) =
            (starts.unwrap_or_default(), own_laps.unwrap_or_default(), 0);
        let source = |(id, size): (usize, u64)| {
            let start = starts.get(id).copied().unwrap_or(end);
            end = start.saturating_add(size);
            let laps = match own_laps.remove(&id) {
                Some(own) => own.boxed(),
                None if chunk == 1 => Box::new(ShuffledLaps::new(size, seed, id as u64)),
                None => {
                    Box::new(ChunkedLaps(size, Shuffling { seed, source: Some(id as u64), chunk }))
                }
            };
            Source { indices: start..end, laps }
        };
        let sources = sizes.into_iter().enumerate().map(source).collect();
        let mixture = py.detach(|| core::Mixture::new(sources, &schedule, seed));
        Ok(Self(Arc::new(mixture.map_err(to_python)?)))
    }

    fn epoch(&self, epoch: u64, epoch_size: u64) -> PyResult<Order> {
        Order::wrap(self.0.epoch(epoch, epoch_size))
    }

    fn draws_before(&self, position: u64) -> Vec<u64> {
        self.0.draws_before(position)
    }

    fn position_of_draw(&self, source: usize, draw: u64, end: u64) -> PyResult<u64> {
        self.0.position_of_draw(source, draw, 0..end).map_err(to_python)
    }
}

#[pyfunction]
pub fn relative_powers(py: Python, sizes: Vec<u64>, exponent: u128) -> Vec<Option<f64>> {
    py.detach(|| core::relative_powers(&sizes, exponent))
}
