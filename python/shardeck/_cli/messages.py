"""Errors, warnings and notes, each as one line on standard error."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from shardeck._base import printable


def say(kind: str, message: object) -> None:
    print(f"shardeck: {kind}: {printable(str(message))}", file=sys.stderr)


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Says each warning once, without Python's file name and line of source."""
    said = set()

    def show(message: Warning | str, *where: object, **more: object) -> None:
        if (text := str(message).removeprefix("shardeck: ")) not in said:
            said.add(text)
            say("warning", text)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", "shardeck: ")
        warnings.showwarning = show
        yield
