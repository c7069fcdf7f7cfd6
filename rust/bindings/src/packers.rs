//! The packers of token batches and grouped batches.

use numpy::{PyArray1, PyArrayMethods, PyReadonlyArray1};
use pyo3::prelude::*;
use shardeck_core::{self as core, Cost, Samples, Sizes, TooLong};

use crate::order::Order;
use crate::runtime::{Indices, detached, detached_if_long, new_indices, thread_limit, to_python};

/// Some of `work`, over the slice of an array of integers. None for any other array.
macro_rules! with_plain {
    ($array:expr, |$values:ident| $work:expr) => {
        with_plain!($array, |$values| $work, i64 i32 u32 i16 u16 i8 u8)
    };
    ($array:expr, |$values:ident| $work:expr, $($kind:ty)*) => {
        None$(.or_else(|| {
            let array = $array.cast::<PyArray1<$kind>>().ok()?.try_readonly().ok()?;
            array.as_slice().ok().map(|$values| $work)
        }))*
    };
}

/// Turns one window of an order into batches.
#[pyclass(frozen, subclass, module = "shardeck._core")]
pub struct Packer(Box<dyn core::Packer>);

impl Packer {
    fn wrap(
        packer: core::Result<impl core::Packer + 'static>,
    ) -> PyResult<PyClassInitializer<Self>> {
        Ok(Self(Box::new(packer.map_err(to_python)?)).into())
    }
}

fn samples<'a>(
    indices: &'a PyReadonlyArray1<i64>,
    values: &'a PyReadonlyArray1<i64>,
) -> PyResult<Samples<'a>> {
    Samples::new(bytemuck::cast_slice(indices.as_slice()?), values.as_slice()?).map_err(to_python)
}

#[pymethods]
impl Packer {
    #[getter]
    fn window_len(&self) -> u64 {
        self.0.window_len()
    }

    fn pack<'py>(
        &self,
        indices: PyReadonlyArray1<'py, i64>,
        values: PyReadonlyArray1<'py, i64>,
        seed: u64,
        epoch: u64,
        window: u64,
    ) -> PyResult<(Indices<'py>, Vec<u64>)> {
        let (py, len) = (indices.py(), indices.as_slice()?.len());
        let samples = samples(&indices, &values)?;
        let batches = detached_if_long(py, len, || self.0.pack(samples, seed, epoch, window))?;
        let rows = batches.indices.into_iter().map(|index| index as i64).collect();
        // The array takes over the memory, which was allocated already.
        Ok((PyArray1::from_vec(py, rows), batches.bounds))
    }

    fn count(
        &self,
        indices: PyReadonlyArray1<i64>,
        values: PyReadonlyArray1<i64>,
    ) -> PyResult<u64> {
        let samples = samples(&indices, &values)?;
        detached_if_long(indices.py(), indices.as_slice()?.len(), || self.0.count(samples))
    }

    /// (window, batches) for those from `first` to `stop`, or none unless `values` is a plain array.
    fn count_windows(
        &self,
        order: &Order,
        values: &Bound<'_, PyAny>,
        first: u64,
        stop: u64,
    ) -> PyResult<Vec<(u64, u64)>> {
        let py = values.py();
        let counts = with_plain!(values, |values| {
            let threads = thread_limit()?;
            detached(py, |poll| {
                core::count_windows(&*self.0, &*order.0, values, first..stop, threads, poll)
            })
        });
        counts.unwrap_or(Ok(Vec::new()))
    }
}

/// A limit on each batch's tokens and rows.
#[pyclass(frozen, extends = Packer, module = "shardeck._core")]
pub struct Budget;

#[pymethods]
impl Budget {
    #[new]
    #[pyo3(signature = (max_tokens, padded, max_rows = None, alone = false))]
    fn new(
        max_tokens: u64,
        padded: bool,
        max_rows: Option<u64>,
        alone: bool,
    ) -> PyResult<PyClassInitializer<Self>> {
        let cost = if padded { Cost::Padded } else { Cost::Sum };
        let too_long = if alone { TooLong::Alone } else { TooLong::Raise };
        // Every row costs a token, so `max_tokens` rows are no limit.
        let budget = core::Budget::new(max_tokens, max_rows.unwrap_or(max_tokens), cost, too_long);
        Ok(Packer::wrap(budget)?.add_subclass(Self))
    }
}

#[derive(FromPyObject)]
enum GivenSizes {
    Same(u64),
    ByLabel(Vec<(i64, u64)>),
}

/// Batches of one group each.
#[pyclass(frozen, extends = Packer, module = "shardeck._core")]
pub struct Grouping;

#[pymethods]
impl Grouping {
    #[new]
    fn new(
        sizes: GivenSizes,
        shuffled: bool,
        drop_short: bool,
    ) -> PyResult<PyClassInitializer<Self>> {
        let sizes = match sizes {
            GivenSizes::Same(size) => Sizes::Same(size),
            GivenSizes::ByLabel(pairs) => Sizes::ByLabel(pairs),
        };
        Ok(Packer::wrap(core::Grouping::new(sizes, shuffled, drop_short))?.add_subclass(Self))
    }
}

/// `values[indices]` as int64, in half of numpy's time, or None unless `values` is a plain array.
#[pyfunction]
pub fn values_at<'py>(
    values: &Bound<'py, PyAny>,
    indices: PyReadonlyArray1<'py, i64>,
) -> PyResult<Option<Indices<'py>>> {
    let (py, indices): (_, &[u64]) = (values.py(), bytemuck::cast_slice(indices.as_slice()?));
    let found =
        with_plain!(values, |values| new_indices(py, indices.len() as u64, |out, _, poll| {
            core::gather(values, indices, bytemuck::cast_slice_mut(out), poll)
        }));
    found.transpose()
}
