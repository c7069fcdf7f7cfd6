"""A manifest: a corpus's files with their counts, so that opening it is one read.

`docs/manifests.md` specifies the format. It is stored, so what it has must keep its meaning.
"""

import gc
import glob
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import quote

from shardeck._base import checks, from_json
from shardeck._corpus import selection
from shardeck._corpus.contents import Bounds, Contents
from shardeck._files import Place, absolute, drafts, urls
from shardeck._formats import Part, Parts, names, what_it_is

VERSION = 1
_MAGIC = b"shardeck manifest "
_FIRST_LINE = re.compile(re.escape(_MAGIC) + rb"([0-9]{1,9}) ([^\n]*)\n")
_FINGERPRINT = re.compile("[0-9a-f]{16}")
# Most paths are relative, and need no closer look.
_is_plain = re.compile(r"[\w-]+(?:[./][\w-]+)*", re.ASCII).fullmatch
# One request brings the manifest of some 300,000 files.
_FIRST_READ = 32 << 20
_LARGEST = 1 << 30
# A file's checksum is that of so many bytes at its start.
_HEAD = 4096
# A file's list has two more only if some loss mask was named.
_USUAL_VALUES = 11


class Manifest(NamedTuple):
    path: str
    parts: Parts
    bounds: Bounds
    fingerprint: str
    eos: int | None
    bos: int | None
    windows: list[Bounds] | None
    selection: selection.Saved | None
    #: Of the selection's documents, for saved state, and the CRC-32 of all its table's rows.
    digest: str | None
    table_checksum: int | None


def is_one(place: Place, path: str) -> bool:
    """For a file that the user named."""
    if path.endswith(names.MANIFEST) or names.has_known_suffix(path):
        return path.endswith(names.MANIFEST)
    return place.is_file(path) and place.open(path).head.startswith(_MAGIC)


def target(path: Any) -> str:
    """Where a manifest may be saved, from what the user typed."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a file's path, got {checks.show(path)}")
    path = os.path.expanduser(urls.checked(os.fsdecode(path)))
    if urls.looks_like_url(path):
        raise ValueError(f"path must be local, got {path!r}: save the manifest, and upload it")
    is_free = not os.path.lexists(path) and os.path.basename(path) not in ("", ".", "..")
    if names.has_known_suffix(path) or not (is_free or _may_replace(path)):
        raise ValueError(
            f"path must be a new file or an earlier manifest, such as web{names.MANIFEST}, got "
            f"{path!r}"
        )
    return absolute(path)


def _may_replace(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return _MAGIC.startswith(file.read(len(_MAGIC)))


def write(path: str, contents: Contents) -> None:
    if contents.opening.is_in_memory:
        raise TypeError(f"a manifest lists files, but this corpus is {contents}: use Corpus.write")
    folder = os.path.join(os.path.dirname(path), "")
    facts: dict[str, Any] = {
        "fingerprint": contents.fingerprint,
        "bounds": contents.core.bounds,
        "eos": contents.eos,
        "bos": contents.bos,
    }
    os.makedirs(folder, exist_ok=True)
    if contents.windows:
        facts["windows"] = contents.windows
    values = len(Part._fields) if any(contents.parts.by_name["loss_path"]) else _USUAL_VALUES
    rows = (json.dumps(_row(part, folder)[:values]) for part in contents.parts)
    files = ', "files": [\n' + ",\n".join(rows) + "\n]}\n"
    if contents.selection:
        _write_selection(path, contents, facts, files)
    else:
        _write_facts(path, facts, files)


def _write_facts(path: str, facts: dict[str, Any], files: str) -> None:
    body = (json.dumps(facts)[:-1] + files).encode()
    drafts.replace(path, b"%s%d %08x\n" % (_MAGIC, VERSION, zlib.crc32(body)), body)


def _write_selection(path: str, contents: Contents, facts: dict[str, Any], files: str) -> None:
    table, core = contents.table(), contents.core
    whole = zlib.crc32(table.rows.data)
    line = f"shardeck selection {contents.fingerprint} {whole:08x}"
    header = (line.ljust(selection.HEADER - 1) + "\n").encode()
    checksum = zlib.crc32((header + table.rows[:_HEAD].tobytes())[:_HEAD])
    facts |= {"bounds": (0, core.documents, 0, core.tokens), "table_checksum": whole}
    facts["digest"] = contents.digest or contents.own_digest()
    # Two files cannot be replaced at once. While the old table is, the manifest names a copy.
    final, copy = path + names.SELECTION, f"{path}.{whole:08x}{names.SELECTION}"
    is_other = os.path.exists(final) and not drafts.starts_with(final, header)
    for name in (copy, final) if is_other else (final,):
        drafts.replace(name, header, table.rows)
        saved = os.path.basename(name), core.documents, core.tokens, checksum, table.has_repeats
        _write_facts(path, facts | {"selection": selection.Saved(*saved)._asdict()}, files)
    for copy in glob.glob(f"{glob.escape(path)}.{'[0-9a-f]' * 8}{names.SELECTION}"):
        drafts.remove(copy)


def check_table(place: Place, saved: Manifest, table: selection.Saved) -> None:
    """Reads all of a selection's table."""
    file, found = place.open(table.path, "selection's table"), 0
    for start in range(selection.HEADER, file.size, _FIRST_READ):
        found = zlib.crc32(file.read(start, start + _FIRST_READ), found)
    if saved.table_checksum not in (None, found):
        raise ValueError(
            f"{table.path} is damaged, or is not the table of {saved.path}: select and save again"
        )


def _row(part: Part, folder: str) -> Part:
    loss_path = part.loss_path and _relative(part.loss_path, folder)
    return part._replace(path=_relative(part.path, folder), loss_path=loss_path)


def _relative(path: str, folder: str) -> str:
    return path[len(folder) :].replace(os.sep, "/") if path.startswith(folder) else path


def read(place: Place, path: str) -> Manifest:
    file = place.open(path, "manifest", _FIRST_READ)
    if not (line := _FIRST_LINE.match(file.read(0, 256))):
        raise ValueError(
            f"{path} is not a manifest, or is damaged: it starts with {file.read(0, 20)!r}"
            f"{what_it_is(file)}"
        )
    if int(line[1]) != VERSION:
        raise ValueError(
            f"{path} is a manifest of version {int(line[1])}, but this shardeck reads only version "
            f"{VERSION}: upgrade it"
        )
    with blamed(path), _without_collections():
        if file.size > _LARGEST:
            raise ValueError(f"it has {file.size:,} bytes, and may have {_LARGEST:,}")
        body = file.read(line.end(), file.size)
        if b"%08x" % zlib.crc32(body) != line[2]:
            raise ValueError(
                "it does not match its checksum, so it was cut short or edited, if only in its "
                "line endings"
            )
        facts = from_json(body)
        if not (_FINGERPRINT.fullmatch(facts["fingerprint"]) and facts["files"]):
            raise ValueError("it lacks its fingerprint or its files")
        folder = path[: len(path) - len(os.path.basename(path))]
        paths, *columns = zip(*facts.pop("files"), strict=True)
        is_http = urls.is_plain_http(folder)
        if 1 + len(columns) == _USUAL_VALUES:
            columns += [(None,) * len(paths), (0,) * len(paths)]
        elif 1 + len(columns) == len(Part._fields):
            columns[-2] = tuple(mask and _located(mask, folder, is_http) for mask in columns[-2])
        else:
            raise ValueError(f"a file has {1 + len(columns)} values, and not {_USUAL_VALUES}")
        located = [folder + p if _is_plain(p) else _located(p, folder, is_http) for p in paths]
        parts = Parts([located, *columns])
        windows = list(map(tuple, facts["windows"])) if "windows" in facts else None
        table = selection.Saved(**facts["selection"]) if "selection" in facts else None
        table = table and table._replace(path=_located(os.fspath(table.path), folder, is_http))
        known = tuple(facts["bounds"]), facts["fingerprint"], facts["eos"], facts["bos"]
        digest = facts.get("digest")
        if digest is not None and not _FINGERPRINT.fullmatch(digest):
            raise ValueError("its digest is not 16 digits")
        return Manifest(path, parts, *known, windows, table, digest, facts.get("table_checksum"))


def _located(path: str, folder: str, is_http: bool) -> str:
    if urls.is_url(path):
        return urls.checked(path)
    if os.path.isabs(path):
        return path
    if ".." in path.split("/"):
        raise ValueError(f"the path {path!r} leaves its folder")
    return folder + (quote(path) if is_http else path)


@contextmanager
def _without_collections() -> Iterator[None]:
    """So many new rows would set off scans of all of torch's objects, which triple the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def blamed(path: str) -> Iterator[None]:
    """Any value in a manifest may be of any type, so whatever it makes fail is damage."""
    try:
        yield
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        cause = error if type(error) is ValueError else repr(error)[:200]
        raise ValueError(f"{path} is damaged: {cause}. Save it again") from None
