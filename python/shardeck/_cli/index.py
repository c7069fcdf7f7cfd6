"""`shardeck index`: one pass that finds the records of tars, or the documents of bare tokens."""

import os
import sqlite3
from argparse import Namespace
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing
from threading import Event
from typing import Any, TypeAlias

from shardeck._cli.journal import Journal
from shardeck._cli.output import Answer, progress_bar
from shardeck._corpus import Contents, documents, joined, manifest, open_files, tables
from shardeck._files import Settings, side_by_side, urls
from shardeck._formats import Files, Part, Table, label, names, tar
from shardeck._records import Shards

#: From a file's number, and a check to call often, to its part and a note on it.
_Scan: TypeAlias = Callable[[int, Callable[[], None]], tuple[Part, Any]]

# A remote thread holds 4 MiB.
_LOCAL_THREADS, _REMOTE_THREADS = 16, 64
_COUNTS = ("tokens", "documents", "pieces", "index_size", "index_checksum")
_SHAPES_SHOWN, _SECONDS_BETWEEN_COMMITS = 12, 1


def answer(args: Namespace) -> Answer:
    of_tokens = (args.format, args.dtype, args.eos, args.loss_masks) != (None,) * 4
    of_tokens = of_tokens or args.save.endswith(names.MANIFEST)
    target = manifest.target(args.save, holds_records=not of_tokens)
    paths = args.paths[0] if len(args.paths) == 1 else args.paths  # A list would insist.
    try:
        return (_of_tokens if of_tokens else _of_shards)(args, paths, target)
    except sqlite3.Error as error:
        raise OSError(f"cannot use the .part files beside {target}: {error}") from None


def _of_shards(args: Namespace, paths: Any, target: str) -> Answer:
    shards, before = Shards(paths, Settings()), None
    if shards.unopened != shards.paths:  # A manifest's shards may have changed.
        before = _saved(shards)
        shards = Shards(list(before.parts.paths), Settings())

    def unscanned(path: str) -> Part:
        file = shards.places.of(path).open(path, "shard")
        return Part(path, "tar", "uint8", 0, size=file.size, checksum=file.checksum)

    def scan(at: int, check: Callable[[], None]) -> tuple[Part, Any]:
        path = shards.tars[at]
        part, _, shapes = tar.scan(path, shards.places.of(path).open(path, "shard"), check)
        return part, shapes

    job = _Job(target, args.part, shards.tars)
    own = side_by_side(unscanned, shards.tars[job.own], shards.patterns)
    if (done := job.run(own, scan)) is None:
        return job.answer_of_a_part()
    parts, notes = done
    contents = shards.contents({part.path: part for part in parts}.__getitem__)
    if not contents.core.documents:
        raise ValueError(f"there is no record in {contents}: a member must be named KEY.FIELD")
    job.finish(contents)
    shapes: dict[str, Answer] = {}
    for part, found in zip(parts, notes, strict=True):
        for fields, count, key in found:
            first = {"records": 0, "first": label(f"{key} in {os.path.basename(part.path)}")}
            shapes.setdefault(" ".join(fields), first)["records"] += count
    rows = sorted(shapes.items(), key=lambda shape: -shape[1]["records"])[:_SHAPES_SHOWN]
    facts = {"shards": len(contents.parts), "records": contents.core.documents}
    if before is not None:
        facts["changed_shards"] = sum(map(_differ, before.parts, contents.parts))
    facts |= {"bytes": sum(contents.parts.by_name["size"])} | job.answer(args.save)
    return facts | ({"shapes": [{"fields": name} | row for name, row in rows]} if rows else {})


def _saved(shards: Shards) -> Contents:
    if len(shards.paths) > 1:
        raise ValueError("name the shards, or one manifest whose shards are to be scanned again")
    contents = shards.contents(dict[str, Part]().__getitem__)
    if contents.is_split or contents.selection:
        raise ValueError(f"{shards.paths[0]} is {contents}: index the shards, and choose again")
    return contents


def _differ(one: Part, other: Part) -> bool:
    return any(
        getattr(one, name) != getattr(other, name) for name in ("size", "checksum", *_COUNTS)
    )


def _of_tokens(args: Namespace, paths: Any, target: str) -> Answer:
    bare = open_files(
        paths, args.format, args.dtype, args.eos, None, Settings(), loss_masks=args.loss_masks
    )
    if bare.indexed or bare.is_split:
        cause = "has a document index already" if bare.indexed else "is not whole files"
        raise ValueError(f"{bare} {cause}: to save its manifest, use `shardeck corpus --save`")
    assert isinstance(bare.opening, Files)
    job, find = _Job(target, args.part, bare.parts.paths), documents.finder(bare)
    if (done := job.run(list(bare.parts)[job.own], find, bare.dtype.name, bare.eos)) is None:
        return job.answer_of_a_part()
    parts, notes = done
    job.finish(contents := joined(parts, bare.opening.settings))
    facts: Answer = {"files": len(parts), "documents": contents.core.documents}
    facts |= {"tokens": contents.core.tokens, "documents_from": " and ".join(sorted(set(notes)))}
    return facts | job.answer(args.save)


class _Job:
    def __init__(self, target: str, part: tuple[int, int] | None, paths: Sequence[str]) -> None:
        self._target, self._part, self._scanned = target, part, 0
        # Parts may be counted from 0 or from 1.
        number, count = (part[0] % part[1], part[1]) if part else (0, 1)
        self.own = slice(len(paths) * number // count, len(paths) * (number + 1) // count)
        # Another machine may have the files under another folder.
        self._shared = len(os.path.dirname(os.path.commonprefix(list(paths))))  # noqa: RUF071
        self._threads = _REMOTE_THREADS if any(map(urls.is_url, paths)) else _LOCAL_THREADS

    def run(
        self, parts: list[Part], scan: _Scan, *settings: Any
    ) -> tuple[list[Part], list[Any]] | None:
        """The parts with their table, and their notes; unless it is only one part of the job."""
        keys = {
            p.path: ascii([p.path[self._shared :], p.size, p.checksum, *settings]) for p in parts
        }
        os.makedirs(os.path.dirname(self._target), exist_ok=True)
        self._files, self._journal = len(parts), Journal(self._target, self._part)
        with closing(self._journal) as journal:
            numbered = enumerate(parts, self.own.start)
            self._scan({at: p for at, p in numbered if keys[p.path] not in journal}, keys, scan)
            if self._part:
                return None
            found, notes, unwritten = [], [], Table.of(b"")
            for part in parts:
                *counts, note = journal.facts(keys[part.path])
                found.append(
                    part._replace(**dict(zip(_COUNTS, counts, strict=True)), table=unwritten)
                )
                notes.append(note)
            return tables.write(self._target, found, lambda p: journal.ends(keys[p.path])), notes

    def _scan(self, parts: dict[int, Part], keys: dict[str, str], scan: _Scan) -> None:
        has_ended = Event()

        def check() -> None:
            if has_ended.is_set():
                raise InterruptedError

        pool = ThreadPoolExecutor(self._threads, "shardeck")
        try:
            with progress_bar("indexing", sum(part.size for part in parts.values())) as bar:
                numbers = {pool.submit(scan, at, check): at for at in parts}
                while numbers:
                    ended = wait(numbers, _SECONDS_BETWEEN_COMMITS, FIRST_EXCEPTION).done
                    # Errors come last, so that the journal keeps all else.
                    for done in sorted(ended, key=lambda it: (bool(it.exception()), numbers[it])):
                        part, note = done.result()
                        counts = [getattr(part, name) for name in _COUNTS]
                        ends = part.table and part.table.in_memory
                        self._journal.add(keys[part.path], [*counts, note], ends or b"")
                        self._scanned += 1
                        bar.update(part.size)
                        del numbers[done]
                    self._journal.commit()
        finally:
            has_ended.set()
            pool.shutdown(cancel_futures=True)

    def finish(self, contents: Contents) -> None:
        manifest.write(self._target, contents)
        self._journal.remove()

    def answer(self, name: str) -> Answer:
        return {"scanned_now": self._scanned, "manifest": label(name)}

    def answer_of_a_part(self) -> Answer:
        then = "put all the parts in one folder, and run this there without --part"
        saved = label(self._journal.path)
        return {"files": self._files, "scanned_now": self._scanned, "part": saved, "next": then}
