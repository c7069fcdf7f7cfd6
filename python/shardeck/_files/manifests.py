"""What any manifest has: a first line with a checksum, then JSON with a row for each file.

`docs/manifests.md` specifies the format. It is stored, so what it has must keep its meaning.
"""

import gc
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

from shardeck._base import from_json
from shardeck._core import Opened
from shardeck._files import drafts, urls
from shardeck._files.places import Place
from shardeck._files.urls import absolute

#: Version 2 is written only for what version 1 cannot hold.
VERSION = 2
MAGIC = b"shardeck manifest "
_FIRST_LINE = re.compile(re.escape(MAGIC) + rb"([0-9]{1,9}) ([^\n]*)\n")
# Most paths are relative, and need no closer look.
_is_plain = re.compile(r"[\w-]+(?:[./][\w-]+)*", re.ASCII).fullmatch
# One request brings the manifest of some 300,000 files.
_FIRST_READ = 32 << 20
_LARGEST = 1 << 30


def target(given: Any, example: str, is_for_data: Callable[[str], object]) -> str:
    """Where a manifest may be saved, from what the user typed."""
    path = urls.typed("path", given, "a file's path")
    if urls.looks_like_url(path):
        raise ValueError(f"path must be local, got {path!r}: save the manifest, and upload it")
    is_free = not os.path.lexists(path) and os.path.basename(path) not in ("", ".", "..")
    if not is_for_data(path) and os.path.isfile(path):
        is_free = MAGIC.startswith(drafts.start_of(path, len(MAGIC)))
    if is_for_data(path) or not is_free:
        raise ValueError(
            f"path must be a new file or an earlier manifest, such as {example}, got {path!r}"
        )
    return absolute(path)


def write(path: str, version: int, facts: dict[str, Any], rows: Iterable[Any]) -> None:
    files = ', "files": [\n' + ",\n".join(map(json.dumps, rows)) + "\n]}\n"
    body = (json.dumps(facts)[:-1] + files).encode()
    drafts.replace(path, [b"%s%d %08x\n" % (MAGIC, version, zlib.crc32(body)), body])


@contextmanager
def reading(place: Place, path: str, what_it_is: Callable[[Opened], str]) -> Iterator[Any]:
    """Its JSON. The manifest is blamed for whatever fails meanwhile."""
    file = place.open(path, "manifest", _FIRST_READ)
    if not (line := _FIRST_LINE.match(file.read(0, 256))):
        raise ValueError(
            f"{path} is not a manifest, or is damaged: it starts with {file.read(0, 20)!r}"
            f"{what_it_is(file)}"
        )
    if not 1 <= int(line[1]) <= VERSION:
        raise ValueError(
            f"{path} is a manifest of version {int(line[1])}, but this shardeck reads only "
            f"versions 1 to {VERSION}: upgrade it"
        )
    # So many new rows would set off scans of all of torch's objects, which triple the time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        with blamed(path):
            if file.size > _LARGEST:
                raise ValueError(f"it has {file.size:,} bytes, and may have {_LARGEST:,}")
            body = file.read(line.end(), file.size)
            if b"%08x" % zlib.crc32(body) != line[2]:
                raise ValueError(
                    "it does not match its checksum, so it was cut short or edited, if only in its "
                    "line endings"
                )
            yield from_json(body)
    finally:
        if was_collecting:
            gc.enable()


@contextmanager
def blamed(path: str) -> Iterator[None]:
    """Any value in a manifest may be of any type, so whatever it makes fail is damage."""
    try:
        yield
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        cause = error if type(error) is ValueError else repr(error)[:200]
        raise ValueError(f"{path} is damaged: {cause}. Save it again") from None


def relative(path: str, folder: str) -> str:
    return path[len(folder) :].replace(os.sep, "/") if path.startswith(folder) else path


def all_located(paths: Iterable[str], folder: str) -> list[str]:
    return [folder + path if _is_plain(path) else located(path, folder) for path in paths]


def located(path: str, folder: str) -> str:
    if urls.is_url(path):
        return urls.checked(path)
    if os.path.isabs(path):
        return path
    if ".." in path.split("/"):
        raise ValueError(f"the path {path!r} leaves its folder")
    return folder + (quote(path) if urls.is_plain_http(folder) else path)
