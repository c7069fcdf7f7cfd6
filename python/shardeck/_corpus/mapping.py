"""Files as read-only arrays of bytes."""

import errno
import os
import stat

import numpy as np
from numpy.typing import NDArray

from shardeck import _core
from shardeck._corpus import foreign


def mapped(path: str, role: str = "token file") -> NDArray[np.uint8]:
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, f"the {role} is missing", path) from None
    if not stat.S_ISREG(mode):  # opening a pipe would wait for ever
        raise ValueError(f"{path} is not a regular file")
    try:
        return _core.map_file(path)
    except OSError as error:
        if error.errno == errno.ENOMEM:
            error.strerror = "cannot map another file: raise vm.max_map_count or `ulimit -v`"
        raise


def check_size(path: str, data: NDArray[np.uint8], expected: int, authority: str) -> None:
    if data.size != expected:
        fault = "truncated" if data.size < expected else "too long"
        raise ValueError(
            f"{path} is {fault} or does not match {authority}: it has {data.size:,} bytes, "
            f"where {expected:,} are expected{what_it_is(data)}"
        )


def what_it_is(data: NDArray[np.uint8]) -> str:
    """A sentence to end an error about a file, if the file is something else altogether."""
    kind = foreign.identify(data[: foreign.START].tobytes(), data.size, width=1)
    return f". It is {kind}" if kind and data[:7].tobytes() != b"MMIDIDX" else ""
