"""Argument checks. Each returns a plain value, or raises an error naming the argument."""

import inspect
import operator
import os
import reprlib
import sys
import warnings
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardeck._base import arrow, mapped

MAX_SIZE = 2**63 - 1
# How many numbers numpy converts between two chances for Ctrl-C.
_PIECE = 2**19

Indices: TypeAlias = NDArray[np.int64]

_BRIEF = reprlib.Repr()
_BRIEF.maxlevel, _BRIEF.maxstring, _BRIEF.maxother = 3, 80, 80


def show(value: object) -> str:
    """A repr that is short and quick, however large or deep the value."""
    try:
        return _BRIEF.repr(value)
    except ValueError:  # Python refuses to print integers with thousands of digits
        return f"a huge {type(value).__name__}"


def warn(message: str) -> None:
    # The user's own frame is at no fixed depth: loaders and frameworks lie between.
    warnings.warn(f"shardeck: {message}", stacklevel=2)


def whole(name: str, value: Any) -> int:
    """A Python, numpy or torch integer as an int. Booleans and floats are mistakes."""
    if type(value) is int:
        return value
    if not isinstance(value, bool) and "bool" not in str(getattr(value, "dtype", "")):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be an integer, got {show(value)}")


def integer(name: str, value: Any, low: int = 0, high: int = MAX_SIZE) -> int:
    number = whole(name, value)
    if not low <= number <= high:
        top = {MAX_SIZE: "2**63 - 1", 2**64 - 1: "2**64 - 1"}.get(high, high)
        raise ValueError(f"{name} must be between {low} and {top}, got {show(number)}")
    return number


class _Default(int):
    """A default that can be told from the same number passed on purpose."""


DEFAULT_SEED = _Default(0)


def seed(value: Any) -> int:
    return integer("seed", value, -(2**63), 2**64 - 1)


def subscript(name: str, value: Any, size: int, *, from_end: bool = True) -> int:
    """A place in a sequence of `size`. With `from_end`, negative ones count back as a list's do."""
    number = value if type(value) is int else whole(name, value)  # It runs for each item.
    if not (-size if from_end else 0) <= number < size:
        raise IndexError(f"{name} {show(number)} is out of range for {size} items")
    return number % size


def flag(name: str, value: Any, *, may_be_none: bool = False) -> bool:
    """`may_be_none` is for torch's own arguments, to which its users pass None for False."""
    is_bit = isinstance(value, int | np.bool_ | np.integer) and value in (0, 1)
    if is_bit or (may_be_none and value is None):
        return bool(value)
    raise TypeError(f"{name} must be True or False, got {show(value)}")


def size_of(name: str, dataset: Any) -> int:
    """The length of anything sized, or an integer itself."""
    if not isinstance(dataset, str | bytes | os.PathLike):
        if hasattr(dataset, "__len__") and getattr(dataset, "ndim", 1) != 0:
            try:
                return len(dataset)
            except OverflowError:
                raise ValueError(f"{name} has 2**63 or more samples: {show(dataset)}") from None
            except (TypeError, NotImplementedError):
                pass
        elif hasattr(dataset, "__index__"):
            return integer(name, dataset)
    raise TypeError(f"{name} must have a length or be an integer, got {show(dataset)}")


def array(name: str, values: Any, *, integers: bool, hint: str = "") -> NDArray[Any]:
    """A numpy view of numbers. Arrays, memory maps and CPU tensors are not copied or read.

    `hint` ends the error for floats where integers are wanted.
    """
    if getattr(values, "mask", None) is not None and isinstance(values, np.ndarray):
        raise TypeError(f"{name} is a masked array, whose mask would be ignored: call its filled()")
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        if values.is_floating_point() and values.element_size() < 4:
            values = values.float()  # numpy has no bfloat16
    try:
        numbers = _as_array(values)
    except ValueError as error:
        raise ValueError(f"{name} must be a regular array, got {show(values)}") from error
    if numbers.size == 0:
        return numbers.astype(np.int64)
    if numbers.dtype.kind in ("iu" if integers else "biuf"):
        return numbers
    if isinstance(values, list | tuple) or (numbers.dtype == object and numbers.ndim == 1):
        for at, value in enumerate(values):  # to name the culprit
            _check_number(f"{name}[{at}]", value, integers, hint)
        return np.array(values, dtype=np.int64 if integers else np.float64)
    is_float = numbers.dtype.kind == "f"
    if is_float and numbers.ndim == 1:
        # A null among integers is what turns a pandas column into floats.
        for at in np.flatnonzero(np.isnan(numbers))[:1]:
            _check_number(f"{name}[{at}]", numbers[at], integers, hint)
    wanted = "integers" if integers else "numbers"
    raise TypeError(f"{name} must hold {wanted}, got {show(values)}{hint if is_float else ''}")


def _check_number(name: str, value: Any, integers: bool, hint: str) -> None:
    if integers and isinstance(value, float | np.floating):
        advice = ": fill or drop that row" if np.isnan(value) else hint
        raise TypeError(f"{name} must be an integer, got {value}{advice}")
    if integers:
        integer(name, value, -MAX_SIZE)
    elif not isinstance(value, float | int | np.number):
        raise TypeError(f"{name} must be a number, got {show(value)}")
    elif isinstance(value, int) and abs(value) > sys.float_info.max:
        raise ValueError(f"{name} is too large for a float: {show(value)}")


def _as_array(values: Any) -> NDArray[Any]:
    if not isinstance(values, list | tuple | range) or len(values) <= _PIECE:
        return np.asarray(values)
    starts = range(0, len(values), _PIECE)
    pieces = [np.asarray(values[at : at + _PIECE]) for at in starts]
    if len({(piece.dtype, piece.shape[1:]) for piece in pieces}) > 1:
        return np.concatenate(pieces)
    joined = np.empty((len(values), *pieces[0].shape[1:]), pieces[0].dtype)
    for at, piece in zip(starts, pieces, strict=True):
        joined[at : at + _PIECE] = piece
    return joined


def vector(name: str, values: Any, *, integers: bool, hint: str = "") -> NDArray[Any]:
    """An `array` of one dimension, which may also be an Arrow or `datasets` column."""
    column = arrow.column(name, values)
    numbers = array(name, column.numbers() if column else values, integers=integers, hint=hint)
    if numbers.ndim != 1:
        raise ValueError(f"{name} must have one dimension, got shape {numbers.shape}")
    shareable: NDArray[Any] = mapped.by_reference(numbers)
    return shareable


def copied(numbers: NDArray[Any], dtype: type[np.generic]) -> NDArray[Any]:
    """`numbers.astype(dtype)` in C order, made so that Ctrl-C can stop it."""
    copy = np.empty(numbers.shape, dtype)
    for at in range(0, len(numbers), _PIECE):
        copy[at : at + _PIECE] = numbers[at : at + _PIECE]
    return copy


def native(numbers: NDArray[Any], dtype: type[np.generic]) -> NDArray[Any]:
    """The numbers in the memory layout that Rust reads, copied only if need be."""
    if numbers.size > _PIECE and not (numbers.dtype == dtype and numbers.flags.c_contiguous):
        return copied(numbers, dtype)
    return np.require(numbers, dtype, ["C_CONTIGUOUS", "ALIGNED"])


def refuse_if_ignored(owner: object, name: str, value: object) -> None:
    """For an attribute named as an argument of one of our classes. A subclass may keep its own."""
    cls: type = type(owner)
    if cls.__module__.startswith("shardeck.") and name in _arguments_not_kept(cls):
        raise AttributeError(
            f"setting {name} to {show(value)} would have no effect: build a new {cls.__name__}"
        )


@cache
def _arguments_not_kept(cls: type) -> frozenset[str]:
    names = inspect.signature(cls).parameters
    return frozenset(name for name in names if not isinstance(getattr(cls, name, None), property))
