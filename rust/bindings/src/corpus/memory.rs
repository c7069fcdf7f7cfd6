//! numpy arrays as bytes, and bytes as numpy arrays. Nothing is copied.

use std::slice::ChunksExactMut;
use std::sync::atomic::AtomicU64;

use numpy::ndarray::ArrayView1;
use numpy::{
    Element, PY_ARRAY_API, PyArray1, PyArrayDescrMethods, PyArrayDyn, PyArrayMethods,
    PyUntypedArray, PyUntypedArrayMethods,
};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use shardeck_core::corpus::IntegerType;
use shardeck_storage::{Array, Bytes};

use crate::runtime::to_python;

#[pyclass(frozen, module = "shardeck._core")]
struct Owner(Bytes);

/// It is read-only.
pub fn array_of(py: Python<'_>, bytes: Bytes) -> PyResult<Bound<'_, PyArray1<u8>>> {
    let owner = Bound::new(py, Owner(bytes))?;
    let bytes = ArrayView1::from(&owner.get().0[..]);
    // SAFETY: the array keeps its owner alive, and the owner never moves or drops the bytes.
    let array = unsafe { PyArray1::borrow_from_array(&bytes, owner.clone().into_any()) };
    array.try_readwrite()?.make_nonwriteable();
    Ok(array)
}

/// For memory that processes share. It is never freed, since a child may outlive its parent's use.
pub fn leak(array: Bound<'_, PyArray1<u64>>) -> PyResult<&'static [AtomicU64]> {
    let (address, len) = {
        let mut words = array.try_readwrite()?;
        let words = words.as_slice_mut()?;
        (words.as_mut_ptr(), words.len())
    };
    std::mem::forget(array);
    // SAFETY: the words are aligned and writable, live for ever, and are used only as atomics.
    Ok(unsafe { std::slice::from_raw_parts(address.cast(), len) })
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

pub fn borrow(array: &Bound<'_, PyUntypedArray>) -> PyResult<Array> {
    let dtype = array.dtype();
    if !array.is_c_contiguous() || dtype.byteorder() == b'>' {
        return Err(PyValueError::new_err("expected contiguous little-endian integers"));
    }
    let kind =
        IntegerType::named(&dtype.getattr("name")?.extract::<String>()?).map_err(to_python)?;
    let len = array.len() * dtype.itemsize();
    if len == 0 {
        return Ok((Bytes::new(), kind));
    }
    // SAFETY: the pointer is to a live array object.
    let address = unsafe { (*array.as_array_ptr()).fields.data } as usize;
    Ok((Bytes::from_owner(Borrowed { _array: array.clone().unbind(), address, len }), kind))
}

/// An array that nothing else has yet, so it needs no borrow, which takes as long as to make it.
pub struct Fresh<'py, T>(Bound<'py, PyArrayDyn<T>>);

impl<'py, T: Element> Fresh<'py, T> {
    /// Unlike the numpy crate's constructors, it does not panic when memory runs out.
    pub fn new(py: Python<'py>, shape: &[usize]) -> PyResult<Self> {
        let (rank, dtype) = (shape.len() as i32, T::get_dtype(py).into_dtype_ptr());
        // SAFETY: numpy only reads the shape, and refuses a length that is negative as an isize.
        // It takes over `dtype`, and returns a new array of `T` in C order, or null.
        unsafe {
            let array = PY_ARRAY_API.PyArray_Empty(py, rank, shape.as_ptr() as _, dtype, 0);
            Ok(Self(Bound::from_owned_ptr_or_err(py, array)?.cast_into_unchecked()))
        }
    }

    pub fn rows(&mut self, len: usize) -> ChunksExactMut<'_, T> {
        // SAFETY: only `self` can reach the array, and it is borrowed for as long as the rows are.
        unsafe { self.0.as_slice_mut() }.unwrap_or_default().chunks_exact_mut(len)
    }

    pub fn into_any(self) -> Bound<'py, PyAny> {
        self.0.into_any()
    }
}
