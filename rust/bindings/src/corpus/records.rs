//! Records, and the scan that finds them in a tar.

use std::sync::Arc;

use numpy::PyReadonlyArray1;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyString};
use shardeck_storage::{self as storage, Columns, Peeking, Place, Scan};

use super::batches::{ReadCounts, Ticket};
use super::documents::Corpus;
use super::files::Opened;
use crate::runtime::{detached, detached_with, to_python};

/// So many names of fields are made once for a batch.
const MOST_NAMES: usize = 32;

#[pyclass(frozen, module = "shardeck._core")]
pub struct Records {
    inner: Arc<storage::Records>,
    fields: Option<Vec<String>>,
}

#[pymethods]
impl Records {
    /// `layouts` has the number of each shard's `columns`, or None for a tar.
    #[new]
    fn new(
        corpus: &Corpus,
        columns: Vec<Vec<(String, Option<u64>)>>,
        layouts: Vec<Option<usize>>,
        fields: Option<Vec<String>>,
    ) -> PyResult<Self> {
        let columns = columns.into_iter().map(|each| each.into_iter().unzip());
        let columns = columns.map(|(names, sizes)| Columns { names, sizes }).collect();
        let inner = storage::Records::new(&corpus.0, columns, layouts).map_err(to_python)?;
        Ok(Self { inner, fields })
    }

    fn will_need(
        &self,
        records: PyReadonlyArray1<i64>,
        counts: Option<&ReadCounts>,
    ) -> PyResult<Ticket> {
        let counts = counts.map(|counts| counts.0.clone()).unwrap_or_default();
        let ticket = self.inner.will_need(&numbers(&records), &counts).map_err(to_python)?;
        Ok(Ticket(vec![ticket]))
    }

    /// Each record's shard, its row there, and the bytes of its fields. An MDS record's key is None.
    fn read<'py>(
        &self,
        records: PyReadonlyArray1<'py, i64>,
        counts: Option<&ReadCounts>,
    ) -> PyResult<Vec<(usize, u64, Bound<'py, PyDict>)>> {
        let (py, records, mut names) = (records.py(), numbers(&records), Vec::new());
        let begun = detached(py, |poll| self.inner.begin(&records, counts.map(|it| &it.0), poll))?;
        let mut made = |place: &Place, bytes: &[u8]| {
            self.item(py, place, bytes, &mut names).map(|item| (place.shard, place.row, item))
        };
        let (mut items, mut peeking, mut far) = (Vec::new(), Peeking::default(), Vec::new());
        for (slot, (place, bytes)) in begun.into_iter().enumerate() {
            let bytes = bytes.as_deref().or_else(|| self.inner.peek(&place, &mut peeking));
            items.push(bytes.map(|bytes| made(&place, bytes)).transpose()?);
            far.extend(bytes.is_none().then_some((slot, place)));
        }
        if !far.is_empty() {
            let read: Vec<_> = detached(py, |poll| {
                far.iter()
                    .map(|(_, place)| self.inner.read_here(place, poll))
                    .collect::<Result<_, _>>()
            })?;
            for ((slot, place), bytes) in far.into_iter().zip(read) {
                items[slot] = Some(made(&place, &bytes)?);
            }
        }
        Ok(items.into_iter().flatten().collect())
    }
}

impl Records {
    fn item<'py>(
        &self,
        py: Python<'py>,
        place: &Place,
        bytes: &[u8],
        names: &mut Vec<(String, Bound<'py, PyString>)>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let (item, mut outcome) = (PyDict::new(py), Ok(()));
        item.set_item(intern!(py, "__key__"), py.None())?;
        let mut add = |field: &str, bytes: &[u8]| {
            let known = names.iter().find(|(name, _)| name == field).map(|(_, made)| made.clone());
            let name = known.unwrap_or_else(|| {
                let made = PyString::new(py, field);
                names.extend((names.len() < MOST_NAMES).then(|| (field.into(), made.clone())));
                made
            });
            item.set_item(name, bytes_of(py, bytes)?)
        };
        let is_kept =
            |field: &str| self.fields.as_ref().is_none_or(|all| all.iter().any(|it| it == field));
        let key = self.inner.divide(place, bytes, |field, bytes| {
            if outcome.is_ok() && is_kept(field) {
                outcome = add(field, bytes);
            }
        });
        outcome?;
        if let Some(key) = key.map_err(to_python)? {
            item.set_item(intern!(py, "__key__"), text_of(py, &key)?)?;
        }
        Ok(item)
    }
}

fn numbers(records: &PyReadonlyArray1<i64>) -> Vec<u64> {
    records.as_array().iter().map(|&record| record as u64).collect()
}

/// Unlike `PyBytes::new`, it does not panic when memory runs out.
fn bytes_of<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    // SAFETY: Python copies so many bytes from the slice, and returns a new object or null.
    unsafe {
        let made = pyo3::ffi::PyBytes_FromStringAndSize(bytes.as_ptr().cast(), bytes.len() as _);
        Bound::from_owned_ptr_or_err(py, made)
    }
}

/// As Python's tarfile reads a name.
fn text_of<'py>(py: Python<'py>, name: &[u8]) -> PyResult<Bound<'py, PyAny>> {
    match str::from_utf8(name) {
        Ok(text) => Ok(PyString::new(py, text).into_any()),
        Err(_) => PyBytes::new(py, name).call_method1("decode", ("utf-8", "surrogateescape")),
    }
}

/// Some fields, how many records have just those, and the first one's key.
type Shape<'py> = (Vec<String>, u64, Bound<'py, PyAny>);

/// Where a tar's records end, their keys, and their shapes. `check` is called often, and may raise.
#[pyfunction]
pub fn scan_tar<'py>(
    py: Python<'py>,
    shard: &Opened,
    check: Py<PyAny>,
) -> PyResult<(Bound<'py, PyAny>, Bound<'py, PyAny>, Vec<Shape<'py>>)> {
    let scan = detached_with(py, |py| check.call0(py).map(drop), |poll| Scan::of(&shard.0, poll))?;
    let shapes = scan.shapes.into_iter();
    let shapes = shapes.map(|it| Ok((it.fields, it.records, text_of(py, &it.first_key)?)));
    Ok((bytes_of(py, &scan.ends)?, bytes_of(py, &scan.keys)?, shapes.collect::<PyResult<_>>()?))
}
