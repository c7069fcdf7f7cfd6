//! Mapped files as numpy arrays, and numpy arrays as the core's memory. Nothing is copied.

use std::fs::File;
use std::path::PathBuf;

use memmap2::Mmap;
use numpy::ndarray::ArrayView1;
use numpy::{PyArray1, PyArrayDescrMethods, PyArrayMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;
use shardeck_core::corpus::{Bytes, Integers};

use crate::runtime::to_python;

#[pyclass(frozen, module = "shardeck._core")]
struct Mapping(Mmap);

/// A file's bytes, read-only. Unlike Python's `mmap`, this keeps no file descriptor open.
#[pyfunction]
pub fn map_file(py: Python<'_>, path: PathBuf) -> PyResult<Bound<'_, PyArray1<u8>>> {
    // SAFETY: a file must not change while it is mapped, which the docs ask of the user. Whatever
    // is read from it is checked before it is used as an offset.
    let map = py.detach(|| unsafe { Mmap::map(&File::open(&path)?) }).map_err(|error| {
        let cause = format!("cannot map the file: {}", error.kind());
        PyOSError::new_err((error.raw_os_error(), cause, path.into_os_string()))
    })?;
    let owner = Bound::new(py, Mapping(map))?;
    let bytes = ArrayView1::from(&owner.get().0[..]);
    // SAFETY: the array keeps its owner alive, and the owner never moves or drops the mapping.
    let array = unsafe { PyArray1::borrow_from_array(&bytes, owner.clone().into_any()) };
    array.try_readwrite()?.make_nonwriteable();
    Ok(array)
}

/// Stops the system from reading ahead in the file that an array views, if `map_file` mapped it.
#[pyfunction]
pub fn expect_random_reads(array: Bound<'_, PyAny>) -> PyResult<()> {
    let mut owner = array;
    while owner.is_instance_of::<PyUntypedArray>() {
        owner = owner.getattr("base")?;
    }
    #[cfg(unix)]
    if let Ok(mapping) = owner.cast::<Mapping>() {
        // It is only advice: where it is refused, reads still work.
        let _ = mapping.get().0.advise(memmap2::Advice::Random);
    }
    Ok(())
}

struct Borrowed {
    _array: Py<PyUntypedArray>,
    address: usize,
    len: usize,
}

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: these are the bytes of a contiguous array, which `_array` keeps alive.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.len) }
    }
}

pub fn bytes_of(array: &Bound<'_, PyUntypedArray>) -> PyResult<Bytes> {
    let dtype = array.dtype();
    if !array.is_c_contiguous() || !b"iu".contains(&dtype.kind()) || dtype.byteorder() == b'>' {
        return Err(PyValueError::new_err("expected contiguous little-endian integers"));
    }
    let len = array.len() * dtype.itemsize();
    if len == 0 {
        return Ok(Bytes::new());
    }
    // SAFETY: the pointer is to a live array object.
    let address = unsafe { (*array.as_array_ptr()).fields.data } as usize;
    Ok(Bytes::from_owner(Borrowed { _array: array.clone().unbind(), address, len }))
}

pub fn integers_of(array: &Bound<'_, PyUntypedArray>) -> PyResult<Integers> {
    let dtype = array.dtype();
    Integers::new(bytes_of(array)?, dtype.itemsize(), dtype.kind() == b'i').map_err(to_python)
}
