"""What `after=state` reads: the saved source that a corpus continues, and the core's way to it."""

from collections.abc import Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from shardeck import _core
from shardeck._base import checks
from shardeck._corpus.contents import Contents
from shardeck._corpus.overlap import part_at
from shardeck._orders.progress import Progress
from shardeck._run.descriptions import Stage, comes_after, counts_of, number_in
from shardeck._run.fingerprints import EXCLUDED, label, warn_of_lost_exclusions
from shardeck._run.stages import SavedRun

#: The core's earlier sequences, their lap, its order, and how many of them it has drawn.
After: TypeAlias = tuple[_core.Sequences, int, _core.Order, int]

# Each stage adds to the cost of a sequence, and to the depth of a recursion.
_MOST_STAGES = 100
_SOURCES_SHOWN = 5


class Origin:
    """The source of a saved run that read a corpus, or that corpus's start."""

    def __init__(self, contents: Contents, state: object) -> None:
        run = SavedRun(state)
        parts = {(name, at): p for name, own in run.data.items() for at, p in enumerate(own)}
        found = {key: part for key, part in parts.items() if _is_at(contents, 0, part)}
        if not found:
            _refuse_unknown(contents, run)
        stages = {key: run.stages(*key) for key in found}
        last = max(stages, key=lambda key: len(stages[key]))
        self.name, self.stages, self.saved = last[0], stages[last], found[last]
        if reader := run.reader_after(self.saved):
            raise ValueError(
                f"after is the state of a run whose {label(reader)} has read on from "
                f"{label(self.name)} with more documents than there are in {contents}, or with "
                "others: open all the files that the latest stage had"
            )
        # The others must be the stages that it has taken over from.
        for key in (key for key in found if key != last):
            is_earlier = comes_after(self.saved, found[key])
            if not (is_earlier and stages[key] == self.stages[: len(stages[key])]):
                _refuse_twice(contents, self.name, key[0])
        self._contents = contents
        unit = "documents" if contents.indexed else "tokens"
        self._old = number_in(self.saved, unit)
        for (name, _), part in parts.items() if self._old < contents.units else ():
            tail = contents.units - number_in(part, unit)
            if tail >= self._old and any(_is_at(contents, at, part) for at in {self._old, tail}):
                _refuse_twice(contents, self.name, name)

    def warn_of_surprises(self, exclusions: dict[str, Any] | None) -> None:
        warn_of_lost_exclusions(self.name, self.saved.get(EXCLUDED), exclusions)
        progress, contents = Progress.read(self.stages[-1]), self._contents
        if progress.lap and not progress.drawn:
            checks.warn(
                f"the saved run had just finished a lap of {label(self.name)}, so its rest is the "
                "whole of the next lap. To read only new files, open them as a corpus of their own"
            )
        if self._old < contents.units and (file := self._file_that_goes_on()):
            checks.warn(
                f"in the saved run, {label(self.name)} ended inside {file}, and what follows there "
                "joins the rest. If a split held that out, it will be trained on: a corpus that "
                'will grow needs split(by="file") from its first day'
            )

    def _file_that_goes_on(self) -> str | None:
        contents = self._contents
        old, new = contents.slice(0, self._old), contents.slice(self._old, contents.units)
        last, first = old.core.origin(old.core.documents - 1)[0], new.core.origin(0)[0]
        return contents.parts.paths[last] if last == first else None


def _is_at(contents: Contents, first: int, part: dict[str, Any]) -> bool:
    found = part_at(contents, first, *counts_of(part))
    return found is not None and found.fingerprint == part.get("fingerprint")


def _refuse_twice(contents: Contents, one: str, other: str) -> NoReturn:
    both = f"two parts of {label(one)}" if one == other else f"{label(one)} and {label(other)}"
    raise ValueError(
        f"after is the state of a run that read {contents} in more than one place, as {both}, so "
        "one rest would repeat what the other has read. If those are different files, open each "
        "source's files as they were"
    )


def _refuse_unknown(contents: Contents, run: SavedRun) -> NoReturn:
    if not run.data:
        raise ValueError(
            "after must be the state of a run that read shardeck.Sequences, through "
            "shardeck.DataLoader or a sampler that was built on them, but it knows no corpus"
        )
    counts = {name: counts_of(part) for name, parts in run.data.items() for part in parts}
    for name in (name for name, own in counts.items() if part_at(contents, 0, *own)):
        raise ValueError(
            f"after is the state of a run in which {label(name)} had as many documents and tokens "
            f"as the start of {contents}, but other tokens or loss masks: restore the old files"
        )
    sizes = "{:,} documents and {:,} tokens".format
    known = [f"{label(name)} had {sizes(*own)}" for name, own in counts.items()]
    raise ValueError(
        f"after is the state of a run that did not read this corpus, nor its start. The corpus is "
        f"{contents}, with {sizes(contents.core.documents, contents.core.tokens)}. In that run, "
        f"{'; '.join(known[:_SOURCES_SHOWN] + ['and so on'] * (len(known) > _SOURCES_SHOWN))}. The "
        "old files must be unchanged, be split and selected by the same rule, and come first. In a "
        "folder, part_10 comes before part_2"
    )


def core_after(contents: Contents, stages: Sequence[Stage]) -> After | None:
    """It reads nothing. A stage that drew nothing is passed over, so that it cuts no document."""
    checks.integer("the number of earlier stages", len(stages), 0, _MOST_STAGES)
    after, (document, _, token, _) = None, contents.core.bounds
    for stage in stages:
        if not (progress := Progress.read(stage)).has_begun:
            continue
        ends = document + number_in(stage, "documents"), token + number_in(stage, "tokens")
        shuffle, seed = stage.get("shuffle"), checks.seed(stage.get("seed")) % 2**64
        earlier = _core.Sequences(
            contents.core.with_bounds((document, ends[0], token, ends[1])),
            number_in(stage, "seq_len"),
            seed if shuffle else None,
            *(False, None, None, np.empty(0, np.uint64)),  # no mark moves a token
            keep_order=shuffle == "cuts",
            after=after,
        )
        after = earlier, progress.dataset_lap, progress.order(earlier.count), progress.drawn
    return after
