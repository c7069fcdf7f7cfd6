"""Errors for a file whose size is not what its header or its index says."""

from shardeck._core import Opened
from shardeck._formats import foreign


def check_size(path: str, file: Opened, expected: int, authority: str) -> None:
    if file.size != expected:
        fault = "truncated" if file.size < expected else "too long"
        raise ValueError(
            f"{path} is {fault} or does not match {authority}: it has {file.size:,} bytes, "
            f"where {expected:,} are expected{what_it_is(file)}"
        )


def what_it_is(file: Opened) -> str:
    """A sentence to end an error about a file, if the file is something else altogether."""
    kind = foreign.identify(file.head[: foreign.START], file.size, width=1)
    return f". It is {kind}" if kind and not file.head.startswith(b"MMIDIDX") else ""
