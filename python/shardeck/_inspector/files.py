"""Finding a saved state in a JSON file or a torch checkpoint, and loading arrays."""

import io
import json
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardeck._base import codec

MAX_BYTES = 2**28


class _Inert:
    """Stands for whatever a pickle names, so that reading one runs none of its code."""

    def __init__(self, *args: object, **kwargs: object) -> None: ...
    def __setstate__(self, state: object) -> None: ...
    def __setitem__(self, key: object, value: object) -> None: ...
    def __call__(self, *args: object) -> None: ...
    def append(self, item: object) -> None: ...


class _PlainDataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else _Inert

    def persistent_load(self, pid: object) -> None:
        """A tensor's storage, which is never read."""


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{size:,} bytes is too large for a saved state")


def _parse(path: Path) -> Any:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if entry.filename.endswith("data.pkl"):
                    _check_size(entry.file_size)
                    return _PlainDataUnpickler(io.BytesIO(archive.read(entry))).load()
        raise ValueError("this archive was not written by torch.save")
    _check_size(path.stat().st_size)
    data = path.read_bytes()
    if not data.strip():
        raise ValueError("the file is empty")
    return json.loads(data, object_pairs_hook=_without_duplicates)


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs if key in codec.KEYS]
    if "order" in keys and len(set(keys)) < len(keys):
        raise ValueError(f"the key {max(keys, key=keys.count)!r} appears twice")
    return dict(pairs)


def _states_in(contents: Any) -> dict[str, dict[str, Any]]:
    """Every state in nested dicts and lists, by its path of keys."""
    found, seen, pending = {}, set(), [("", contents)]
    while pending:
        path, item = pending.pop()
        if not isinstance(item, dict | list | tuple) or id(item) in seen or len(path) > 1000:
            continue
        seen.add(id(item))
        # Three keys are enough, so that a damaged state is found and its fault named.
        if isinstance(item, dict) and sum(key in item for key in codec.KEYS) >= 3:
            found[path.lstrip("/")] = item
        else:
            children = item.items() if isinstance(item, dict) else enumerate(item)
            pending += [(f"{path}/{key}", child) for key, child in children]
    return found


def read_state(path: Path, key: str | None) -> dict[str, Any]:
    if path.is_dir():
        raise ValueError(f"{path} is a folder: name the file that holds the state")
    try:
        states = _states_in(_parse(path))
    except OSError as error:
        raise ValueError(f"{path}: {error.strerror}") from None
    except Exception as error:  # a damaged pickle or archive can raise nearly anything
        raise ValueError(f"{path} cannot be read as JSON or a torch checkpoint: {error}") from None
    if not states:
        raise ValueError(f"{path} holds no shardeck state, a dict with the keys {codec.KEYS}")
    first, *others = states.values()
    if key is None and all(state == first for state in others):
        return first
    if key not in states:
        raise ValueError(f"{path} holds states at {sorted(states)}: choose one with --key")
    return states[key]


def read_array(flag: str, path: Path) -> NDArray[Any]:
    try:
        array: NDArray[Any] = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise ValueError(f"{flag} {path}: {error.strerror}") from None
    except (ValueError, EOFError) as error:
        raise ValueError(f"{flag} {path} is not an array from numpy.save: {error}") from None
    return array
