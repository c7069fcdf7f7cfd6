//! What long work needs from the interpreter: errors, memory, threads and signals.

use std::env;
use std::num::NonZero;
use std::time::{Duration, Instant};

use numpy::{PyArray1, PyArrayMethods};
use pyo3::exceptions::{PyIndexError, PyKeyboardInterrupt, PyMemoryError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use shardeck_core::{Backend, Error, Poll, TASK_LEN};
use shardeck_storage::{self as storage, Fault};

pub type Indices<'py> = Bound<'py, PyArray1<i64>>;

/// Below this, work takes less time than winning the GIL back from a busy thread would.
const DETACH_LEN: usize = 1 << 16;
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Every rank on a node fills at once, and memory bandwidth runs out before cores do.
const DEFAULT_MAX_THREADS: usize = 8;

pyo3::import_exception!(shardeck._base.reads, FileMissing);
pyo3::import_exception!(shardeck._base.reads, ReadError);
pyo3::import_exception!(shardeck._base.reads, ReadRefused);
pyo3::import_exception!(shardeck._base.reads, StoreUnreachable);
const ENOENT: i32 = 2;
const EIO: i32 = 5;
const EACCES: i32 = 13;

pub fn to_python(error: impl Into<storage::Error>) -> PyErr {
    match error.into() {
        storage::Error::Core(error) => core_to_python(error),
        storage::Error::Read { fault, cause, location } => {
            let arguments = |number| (number, cause, location.as_os_str().to_owned());
            match fault {
                Fault::Missing => FileMissing::new_err(arguments(ENOENT)),
                Fault::Refused => ReadRefused::new_err(arguments(EACCES)),
                Fault::Unreachable => StoreUnreachable::new_err(arguments(EIO)),
                Fault::Other(number) => ReadError::new_err(arguments(number.unwrap_or(EIO))),
            }
        }
    }
}

fn core_to_python(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::OutOfRange { .. } | Error::Invalid(_) => PyValueError::new_err(message),
        Error::OutOfBounds { .. } => PyIndexError::new_err(message),
        Error::OutOfMemory(_) => PyMemoryError::new_err(message),
        Error::Dropped(_) | Error::Missing => PyValueError::new_err(message),
        Error::Caller(error) => match error.0.downcast_ref::<PyErr>() {
            Some(raised) => Python::attach(|py| raised.clone_ref(py)),
            None => PyValueError::new_err(message),
        },
        Error::Interrupted => PyKeyboardInterrupt::new_err(message),
    }
}

/// The name of the instruction set in use: "avx512", "avx2", "portable" or "scalar".
#[pyfunction]
pub fn backend() -> &'static str {
    Backend::active().name()
}

pub fn select_backend() -> PyResult<()> {
    let Some(name) = setting("SHARDECK_BACKEND") else { return Ok(()) };
    Backend::select(&name)
        .map_err(|error| PyValueError::new_err(format!("SHARDECK_BACKEND: {error}")))
}

fn setting(name: &str) -> Option<String> {
    let value = env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

pub fn thread_limit() -> PyResult<usize> {
    let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
    let Some(value) = setting("SHARDECK_NUM_THREADS") else {
        return Ok(cores.min(DEFAULT_MAX_THREADS));
    };
    let message = || format!("SHARDECK_NUM_THREADS must be a positive integer, got {value:?}");
    let cap: NonZero<usize> = value.parse().map_err(|_| PyValueError::new_err(message()))?;
    Ok(cores.min(cap.get()))
}

fn log_any_wait(py: Python) -> PyResult<()> {
    if let Some(notice) = storage::take_notice() {
        let logger = py.import("logging")?.call_method1("getLogger", ("shardeck",))?;
        logger.call_method1("warning", ("shardeck: %s", notice))?;
    }
    Ok(())
}

/// Runs `work` without the GIL, taking it back now and then to run signal handlers.
pub fn detached<T: Send, E: Send + Into<storage::Error>>(
    py: Python,
    work: impl Send + FnOnce(Poll) -> Result<T, E>,
) -> PyResult<T> {
    detached_with(py, |py| py.check_signals(), work)
}

/// The same, for a thread that gets no signals, and so needs another `check`.
pub fn detached_with<T: Send, E: Send + Into<storage::Error>>(
    py: Python,
    check: impl Sync + Fn(Python) -> PyResult<()>,
    work: impl Send + FnOnce(Poll) -> Result<T, E>,
) -> PyResult<T> {
    let (mut raised, mut polled) = (None, Instant::now());
    let outcome = py.detach(|| {
        work(&mut || {
            if polled.elapsed() >= POLL_INTERVAL {
                raised = Python::attach(|py| check(py).and_then(|()| log_any_wait(py))).err();
                polled = Instant::now();
            }
            if raised.is_some() { Err(Error::Interrupted) } else { Ok(()) }
        })
    });
    let logged = log_any_wait(py);
    let value = outcome.map_err(|error| raised.unwrap_or_else(|| to_python(error)))?;
    logged.map(|()| value)
}

/// Runs `work` on `len` items, without the GIL if they are many.
pub fn detached_if_long<T: Send>(
    py: Python,
    len: usize,
    work: impl Send + FnOnce() -> Result<T, Error>,
) -> PyResult<T> {
    if len < DETACH_LEN { work() } else { py.detach(work) }.map_err(to_python)
}

/// A new array of `len` indices, written by `write(out, threads, poll)`.
pub fn new_indices<'py>(
    py: Python<'py>,
    len: u64,
    write: impl Send + FnOnce(&mut [u64], usize, Poll) -> Result<(), Error>,
) -> PyResult<Indices<'py>> {
    // Through Python, because the numpy crate's constructors panic when memory runs out.
    static EMPTY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    if len > isize::MAX as u64 / 8 {
        return Err(to_python(Error::OutOfMemory(len)));
    }
    let empty = EMPTY.import(py, "numpy", "empty")?;
    let array: Indices = empty.call1((len, numpy::dtype::<i64>(py)))?.cast_into()?;
    let mut borrowed = array.try_readwrite()?;
    let out: &mut [u64] = bytemuck::cast_slice_mut(borrowed.as_slice_mut()?);
    if out.len() < DETACH_LEN {
        write(out, 1, &mut || Ok(())).map_err(to_python)?;
    } else {
        let threads = if out.len() < 2 * TASK_LEN { 1 } else { thread_limit()? };
        detached(py, |poll| write(out, threads, poll))?;
    }
    drop(borrowed);
    Ok(array)
}

pub fn copy_indices<'py>(py: Python<'py>, values: &[u64]) -> PyResult<Indices<'py>> {
    new_indices(py, values.len() as u64, |out, _, _| {
        out.copy_from_slice(values);
        Ok(())
    })
}
