"""Replacing files so that a kill at any moment leaves the old version or the new one."""

import os
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def replace(path: str, pieces: Iterable[Any]) -> None:
    """Under another name first, so that no rank ever reads half of it."""
    draft = f"{path}.{uuid.uuid4().hex}.tmp"
    try:
        with open(draft, "wb") as file:
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    finally:
        Path(draft).unlink(missing_ok=True)


def start_of(path: str, size: int) -> bytes:
    if not os.path.isfile(path):
        return b""
    with open(path, "rb") as file:
        return file.read(size)
