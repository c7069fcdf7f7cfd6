"""Token files as the source of a corpus, each in its own format."""

import os
from typing import Any

import numpy as np

from shardeck._base import checks
from shardeck._corpus import datatrove, flat, megatron
from shardeck._corpus.parts import Part

FORMATS = ("megatron", "datatrove", "llm.c", "npy", "flat")


def check_format(format: Any) -> None:
    if format is not None and not (isinstance(format, str) and format in FORMATS):
        raise ValueError(f"format must be one of {FORMATS} or None, got {checks.show(format)}")


class Files:
    """Paths with their formats. Folders and globs are gone, so a worker opens the same files."""

    def __init__(self, files: list[tuple[str, str | None]], dtype: np.dtype[Any] | None) -> None:
        self._files, self.dtype = files, dtype

    def __str__(self) -> str:
        more = len(self._files) - 1
        return self._files[0][0] + (f" and {more:,} more" if more else "")

    def parts(self) -> list[Part]:
        return [_read(path, format, self.dtype) for path, format in self._files]


def _read(path: str, format: str | None, dtype: np.dtype[Any] | None) -> Part:
    has_index = path.endswith(".bin") and os.path.lexists(megatron.index_path(path))
    if format == "megatron" or (format is None and has_index):
        return megatron.read(path)
    if format == "datatrove" or (format is None and path.endswith(".ds")):
        return datatrove.read(path)
    if os.path.lexists(loss := f"{path}.loss"):
        raise ValueError(f"{loss} is a loss mask, which only the datatrove format applies")
    return flat.read(path, format, dtype)
