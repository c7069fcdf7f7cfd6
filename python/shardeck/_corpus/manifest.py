"""A corpus's manifest: its files with their counts, so that opening it is one read."""

import glob
import os
import re
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from shardeck._corpus import selection
from shardeck._corpus.contents import Contents, restored
from shardeck._files import Places, Settings, drafts, manifests, side_by_side
from shardeck._formats import Files, Part, Parts, find, names, what_it_is

_FINGERPRINT = re.compile("[0-9a-f]{16}")
_BYTES_AT_ONCE = 32 << 20
# A file's checksum is that of so many bytes at its start.
_HEAD = 4096
# A file's list has two more only if some loss mask was named.
_USUAL_VALUES = 11


class Manifest:
    def __init__(self, places: Places, path: str) -> None:
        self.path, folder = path, path[: len(path) - len(os.path.basename(path))]
        with manifests.reading(places.of(path), path, what_it_is) as facts:
            if not (_FINGERPRINT.fullmatch(facts["fingerprint"]) and facts["files"]):
                raise ValueError("it lacks its fingerprint or its files")
            paths, *columns = zip(*facts.pop("files"), strict=True)
            if 1 + len(columns) == _USUAL_VALUES:
                columns += [(None,) * len(paths), (0,) * len(paths)]
            elif 1 + len(columns) == len(Part._fields):
                masks = columns[-2]
                columns[-2] = tuple(mask and manifests.located(mask, folder) for mask in masks)
            else:
                raise ValueError(f"a file has {1 + len(columns)} values, and not {_USUAL_VALUES}")
            self.parts = Parts([manifests.all_located(paths, folder), *columns])
            extents = list(map(tuple, facts["windows"])) if "windows" in facts else None
            table = selection.Saved(**facts["selection"]) if "selection" in facts else None
            table = table and table._replace(path=manifests.located(os.fspath(table.path), folder))
            self._table, self._table_checksum = table, facts.get("table_checksum")
            self._eos, self._bos = facts["eos"], facts["bos"]
            if (digest := facts.get("digest")) is not None and not _FINGERPRINT.fullmatch(digest):
                raise ValueError("its digest is not 16 digits")
            self._view = tuple(facts["bounds"]), facts["fingerprint"], extents, table, digest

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


def target(path: Any) -> str:
    return manifests.target(path, f"web{names.MANIFEST}", names.known_suffix)


def write(path: str, contents: Contents) -> None:
    if contents.opening.is_in_memory:
        raise TypeError(f"a manifest lists files, but this corpus is {contents}: use Corpus.write")
    folder = os.path.join(os.path.dirname(path), "")
    facts: dict[str, Any] = {"fingerprint": contents.fingerprint, "bounds": contents.core.bounds}
    facts |= {"eos": contents.eos, "bos": contents.bos}
    if contents.extents:
        facts["windows"] = contents.extents
    values = len(Part._fields) if any(contents.parts.by_name["loss_path"]) else _USUAL_VALUES
    rows = []
    for part in contents.parts:
        mask = part.loss_path and manifests.relative(part.loss_path, folder)
        row = part._replace(path=manifests.relative(part.path, folder), loss_path=mask)
        rows.append(row[:values])
    os.makedirs(folder, exist_ok=True)
    if contents.selection:
        _write_selection(path, contents, facts, rows)
    else:
        manifests.write(path, facts, rows)


def _write_selection(path: str, contents: Contents, facts: dict[str, Any], rows: Any) -> None:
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
        drafts.replace(name, header, table.rows)
        saved = os.path.basename(name), core.documents, core.tokens, checksum, table.has_repeats
        manifests.write(path, facts | {"selection": selection.Saved(*saved)._asdict()}, rows)
    for copy in glob.glob(f"{glob.escape(path)}.{'[0-9a-f]' * 8}{names.SELECTION}"):
        Path(copy).unlink(missing_ok=True)
