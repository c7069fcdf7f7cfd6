"""Checking that a framework's code is where, and roughly what, a host expects.

A host reads frames and attributes by name. After a rename it would find nothing, which looks
exactly like a framework that is not calling.
"""

import importlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any


def version_of(package: str) -> str:
    """As in "lightning 2.6.0"."""
    root = package.partition(".")[0]
    return f"{root} {getattr(sys.modules[root], '__version__', 'of unknown version')}"


def is_at_least(package: str, *version: int) -> bool:
    numbers = version_of(package).partition(" ")[2].split(".")[: len(version)]
    return not all(map(str.isdigit, numbers)) or tuple(map(int, numbers)) >= version


def difference(package: str, expected: Mapping[str, str]) -> str | None:
    """The first way in which a package is not as expected, in words.

    `expected` maps "module:Class.function" to the names that the function must mention.
    """
    for place, names in expected.items():
        module, _, path = f"{package}.{place}".partition(":")
        try:
            found: Any = importlib.import_module(module)
        except ImportError as error:
            if f"{module}.".startswith(f"{error.name}."):
                return f"it has no module {module}"
            return f"its module {module} cannot be imported ({error})"
        for name in path.split("."):
            found = inspect.getattr_static(found, name, None)
            found = found.fget if isinstance(found, property) else getattr(found, "__func__", found)
            if found is None:
                return f"{module} has no {path}"
            found = inspect.unwrap(found)
            if not str(getattr(found, "__module__", "")).startswith(f"{package}."):
                break  # another library's patch, which usually calls the original
            if (found.__module__, found.__name__) != (module, name):
                return f"{module}.{path} has become {found.__module__}.{found.__qualname__}"
        else:
            mentioned = set(_mentions(found.__code__)) if names else set()
            for name in (name for name in names.split() if name not in mentioned):
                return f"{path} does not use {name}"
    return None


def codes_in(code: CodeType) -> list[CodeType]:
    """A function's code, and that of the functions and comprehensions inside it."""
    inner = (codes_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return [code, *(each for codes in inner for each in codes)]


def _mentions(function: CodeType) -> Iterator[object]:
    for code in codes_in(function):
        yield from (*code.co_names, *code.co_varnames, *code.co_cellvars)
        for constant in code.co_consts:
            yield from constant if isinstance(constant, tuple) else (constant,)
