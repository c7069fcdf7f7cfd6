"""From what a user types to a list of token files, the same on every machine."""

import errno
import glob
import os
from collections.abc import Iterable, Sequence
from typing import Any

from shardeck._base import checks

# Each suffix that marks part of a corpus, and the suffix of the file that holds its tokens.
_SUFFIXES = {
    ".bin": ".bin",
    ".idx": ".bin",
    ".ds": ".ds",
    ".ds.index": ".ds",
    ".ds.loss": ".ds",
    ".ds.metadata": ".ds",
    ".npy": ".npy",
}
_SUFFIX_OF_FORMAT = {"megatron": ".bin", "datatrove": ".ds", "llm.c": ".bin", "npy": ".npy"}
_FORMAT_OF_INDEX = {".idx": "megatron", ".ds.index": "datatrove"}


def token_files(paths: Any, format: str | None) -> list[tuple[str, str | None]]:
    """The absolute path of each file of tokens, with its format if that is known."""
    files: dict[str, str | None] = {}
    named = set()
    for path in (path for pattern in _patterns(paths) for path in _expand(pattern, format)):
        if (path := os.path.abspath(path)) in named:
            raise ValueError(f"{path} is named twice, so its tokens would be read twice a lap")
        named.add(path)
        suffix = _suffix(path)
        file = path.removesuffix(suffix) + _SUFFIXES.get(suffix, "")
        files[file] = format or files.get(file) or _FORMAT_OF_INDEX.get(suffix)
    return list(files.items())


def _patterns(paths: Any) -> list[str]:
    one = isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable)
    try:
        patterns = [os.fsdecode(path) for path in ([paths] if one else paths)]
    except TypeError:
        raise TypeError(
            f"paths must be a path or a list of paths, got {checks.show(paths)}"
        ) from None
    if not patterns or not all(patterns):
        raise ValueError(f"paths must not be empty, got {checks.show(paths)}")
    # A set, or Path.glob's generator, comes in another order on another machine.
    return patterns if isinstance(paths, Sequence) else sorted(patterns, key=os.fsencode)


def _expand(pattern: str, format: str | None) -> list[str]:
    path = os.path.expanduser(pattern)
    # Megatron keeps its cache in a folder named as the prefix, so a prefix comes before a folder.
    if not os.path.isfile(path) and os.path.exists(f"{path}.idx"):
        return [f"{path}.idx"]
    wanted = [_SUFFIX_OF_FORMAT[format]] if format in _SUFFIX_OF_FORMAT else [".bin", ".ds", ".npy"]
    if os.path.isdir(path):
        files = [os.path.join(path, name) for name in os.listdir(path) if not name.startswith(".")]
        found = [file for file in files if _SUFFIXES.get(_suffix(file)) in wanted]
        cause = f"this folder has no {' or '.join(wanted)} file; for subfolders, use a glob with **"
    elif os.path.lexists(path):
        return [path]
    elif os.path.exists(f"{path}.bin"):
        return [f"{path}.idx"]  # a prefix, whose index will be reported missing
    elif glob.escape(path) != path:
        files = _matches(path) or _matches(f"{path}.idx") or _matches(os.path.join(path, "*"))
        found = [f for f in files if format == "flat" or _SUFFIXES.get(_suffix(f)) in wanted]
        cause = "this glob matches no file"
        if files:
            cause += f' that ends in {" or ".join(wanted)}; for bare tokens, pass format="flat"'
    else:
        found, cause = [], "no such file, folder or Megatron prefix"
        if "://" in path:
            cause += "; a corpus is mapped into memory, so it must be on a mounted file system"
    if not found:
        raise FileNotFoundError(errno.ENOENT, cause, pattern)
    return sorted(found, key=os.fsencode)


def _matches(pattern: str) -> list[str]:
    return [match for match in glob.glob(pattern, recursive=True) if not os.path.isdir(match)]


def _suffix(path: str) -> str:
    return next((suffix for suffix in _SUFFIXES if path.endswith(suffix)), "")
