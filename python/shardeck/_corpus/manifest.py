"""A manifest of token files or of shards, with their counts, so that opening them is one read."""

import glob
import os
import re
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from shardeck._corpus import manifest_rows, selection, tables
from shardeck._corpus.contents import Contents, restored
from shardeck._files import Places, Settings, drafts, manifests, side_by_side
from shardeck._formats import Files, Part, find, names, what_it_is
from shardeck._formats.parts import SHARD_FORMATS

_FINGERPRINT = re.compile("[0-9a-f]{16}")
_BYTES_AT_ONCE = 32 << 20
# A file's checksum is that of so many bytes at its start.
_HEAD = 4096
_OF_A_TABLE = ("documents", "pieces", "index_size", "index_checksum", "table", "table_offset")


class Manifest:
    def __init__(self, places: Places, path: str, holds_records: bool = False) -> None:
        self.path, folder = path, path[: len(path) - len(os.path.basename(path))]
        with manifests.reading(places.of(path), path, what_it_is) as facts:
            if not (_FINGERPRINT.fullmatch(facts["fingerprint"]) and facts["files"]):
                raise ValueError("it lacks its fingerprint or its files")
            self.parts = manifest_rows.read(facts, folder)
            extents = list(map(tuple, facts["windows"])) if "windows" in facts else None
            table = selection.Saved(**facts["selection"]) if "selection" in facts else None
            table = table and table._replace(path=manifests.located(os.fspath(table.path), folder))
            self._table, self._table_checksum = table, facts.get("table_checksum")
            self._eos, self._bos = facts["eos"], facts["bos"]
            if (digest := facts.get("digest")) is not None and not _FINGERPRINT.fullmatch(digest):
                raise ValueError("its digest is not 16 digits")
            self._view = tuple(facts["bounds"]), facts["fingerprint"], extents, table, digest
        if any((part.format in SHARD_FORMATS) != holds_records for part in self.parts.kinds):
            what, opener = ("token files", "Corpus") if holds_records else ("shards", "Records")
            raise ValueError(f"{path} is a manifest of {what}: open it with shardeck.{opener}")

    def open(self, settings: Settings, eos: Any = None, bos: Any = None) -> Contents:
        with manifests.blamed(self.path):
            names.check_once(self.parts.paths)
            contents = restored(Files(self.parts, settings), self._eos, self._bos, self._view)
        if eos is not None or bos is not None:
            contents = restored(contents.opening, eos, bos, self._view)
        if self._table and contents.core.documents:
            contents.core.origin(0)  # so that a table which was left behind is missed at once
        return contents

    def check_is_current(self, places: Places) -> None:
        """Opens each file, and reads all of a selection's table."""

        def check(part: Part) -> None:
            now = find(places, part.path, part.format, part.type, part.loss_path).part
            now = now._replace(**{name: getattr(part, name) for name in _OF_A_TABLE if part.table})
            for field, then, found in zip(Part._fields, part, now, strict=True):
                if then != found:
                    raise ValueError(
                        f"{self.path} is stale, since {part.path} has changed: {field} was {then}, "
                        f"and is {found}. Restore the files, or open them and save a new manifest"
                    )

        side_by_side(check, list(self.parts), self.parts.paths[:1])
        if self._table:
            path, checksum = self._table.path, 0
            file = places.of(path).open(path, "selection's table")
            for start in range(selection.HEADER, file.size, _BYTES_AT_ONCE):
                checksum = zlib.crc32(file.read(start, start + _BYTES_AT_ONCE), checksum)
            if self._table_checksum not in (None, checksum):
                raise ValueError(
                    f"{path} is damaged, or is not the table of {self.path}: select and save again"
                )


def target(path: Any, holds_records: bool = False) -> str:
    def is_for_data(path: str) -> bool:
        other = names.MANIFEST if holds_records else names.RECORDS
        return bool(names.known_suffix(path)) or path.endswith((".tar", ".mds", other))

    example = f"laion{names.RECORDS}" if holds_records else f"web{names.MANIFEST}"
    return manifests.target(path, example, is_for_data)


def write(path: str, contents: Contents) -> None:
    if contents.opening.is_in_memory:
        raise TypeError(f"a manifest lists files, but this corpus is {contents}: use Corpus.write")
    folder = os.path.join(os.path.dirname(path), "")
    facts: dict[str, Any] = {"fingerprint": contents.fingerprint, "bounds": contents.core.bounds}
    facts |= {"eos": contents.eos, "bos": contents.bos}
    if contents.extents:
        facts["windows"] = contents.extents
    os.makedirs(folder, exist_ok=True)
    parts = tables.write(path, list(contents.parts), tables.reader(contents.places()))
    version, shared, rows = manifest_rows.written(parts, folder)
    facts |= shared
    if contents.selection:
        _write_selection(path, contents, facts, partial(manifests.write, path, version, rows=rows))
    else:
        manifests.write(path, version, facts, rows)
    tables.remove_others(path, parts)


def _write_selection(
    path: str, contents: Contents, facts: dict[str, Any], write: Callable[[dict[str, Any]], None]
) -> None:
    table, core = contents.selection, contents.core
    if not isinstance(table, selection.InMemory) or core.bounds != contents.uncut:
        table = selection.select(core, np.ones(core.documents, bool))  # its own rows, in memory
    whole = zlib.crc32(table.rows.data)
    line = f"shardeck selection {contents.fingerprint} {whole:08x}"
    header = (line.ljust(selection.HEADER - 1) + "\n").encode()
    checksum = zlib.crc32((header + table.rows[:_HEAD].tobytes())[:_HEAD])
    facts |= {"bounds": (0, core.documents, 0, core.tokens), "table_checksum": whole}
    facts["digest"] = contents.digest or selection.digest_of(core)
    # Two files cannot be replaced at once. While the old table is, the manifest names a copy.
    final, copy = path + names.SELECTION, f"{path}.{whole:08x}{names.SELECTION}"
    is_other = os.path.exists(final) and drafts.start_of(final, len(header)) != header
    for name in (copy, final) if is_other else (final,):
        drafts.replace(name, [header, table.rows])
        saved = os.path.basename(name), core.documents, core.tokens, checksum, table.has_repeats
        write(facts | {"selection": selection.Saved(*saved)._asdict()})
    for copy in glob.glob(f"{glob.escape(path)}.{'[0-9a-f]' * 8}{names.SELECTION}"):
        Path(copy).unlink(missing_ok=True)
