"""The stages that a saved run's corpora have been through, and how a rest carries the run on."""

from itertools import count
from typing import Any

from shardeck._base import codec
from shardeck._orders.base import inner_description
from shardeck._orders.mixture import REMIX_HINT
from shardeck._orders.progress import Progress, progress_in
from shardeck._plans.scheduled import Scheduled
from shardeck._run.descriptions import CUTTING, Stage, comes_after, earlier_stages, size_of
from shardeck._run.fingerprints import Data, label, without_exclusions


class SavedRun:
    def __init__(self, state: object) -> None:
        self.position, self.description = codec.read(state)
        self.data: Data = codec.pop_data(self.description)

    @property
    def _order(self) -> dict[str, Any]:
        is_scheduled = self.description.get("kind") == Scheduled.kind
        return inner_description(self.description) if is_scheduled else self.description

    def stages(self, name: str, at: int) -> list[Stage]:
        """Those of one of a source's corpora, up to where the state stands."""
        part, (epoch, offset, *_) = self.data[name][at], self.position
        try:
            if "packing" in part:
                raise ValueError("it was packed, and only a table could tell what its rows held")
            sizes = list(map(size_of, self.data[name]))
            progress = progress_in(self._order, epoch, offset, name, sizes, at)
        except ValueError as error:
            raise ValueError(
                f"there is no rest of {label(name)} in the saved run: {error}"
            ) from None
        stage = {field: part.get(field) for field in CUTTING} | progress._asdict()
        return [*earlier_stages(part), stage]

    def hand_over(self, own: Data, *, may_remix: bool) -> None:
        """Renames each source whose name a rest takes over, so that the rest is a new source."""
        for name, parts in own.items():
            kept = list(map(without_exclusions, self.data.get(name, ())))
            rests = [part for part in parts if "after" in part and part not in kept]
            if name in [self._origin(name, rest) for rest in rests]:
                self._check_may_take_over(name, [p for p in parts if p not in rests], may_remix)
                taken = {*own, *self._order.get("history", self._order)["names"]}
                free = (f"{name}@{stage}" for stage in count(1))
                self._rename(name, next(each for each in free if each not in taken))

    def reader_after(self, part: dict[str, Any]) -> str | None:
        """The source that has a rest of a described corpus, if any has."""
        has_rest = (n for n, parts in self.data.items() if any(comes_after(p, part) for p in parts))
        return next(has_rest, None)

    def _origin(self, name: str, rest: dict[str, Any]) -> str | None:
        """The source that a rest comes straight after. The state must be the rest's own."""
        for source, parts in self.data.items():
            for at, part in enumerate(parts):
                if comes_after(rest, part) and len(earlier_stages(part)) + 1 == len(rest["after"]):
                    self._check_is_next(name, rest["after"][-1], source, at)
                    return source
        return None

    def _check_is_next(self, name: str, then: Stage, source: str, at: int) -> None:
        if (here := self.stages(source, at)[-1]) != then:
            raise ValueError(
                f"{label(name)} is the rest after another state, in which {label(source)} had "
                f"{_drawn(then)}. In this one it has {_drawn(here)}: give after= the state at "
                "which the earlier stage ended, and load that or a later one. To roll back into "
                "the earlier stage, build that stage's loader"
            )
        if reader := self.reader_after(self.data[source][at]):
            raise ValueError(
                f"{label(name)} is a rest of {label(source)}, but this state's {label(reader)} "
                "has already read on from there. To resume that stage, keep its name, files, "
                "seq_len and seed. To begin another, as for new files, give after= this state"
            )

    def _check_may_take_over(self, name: str, others: list[Stage], may_remix: bool) -> None:
        if self._order.get("names") is None:
            raise ValueError(
                f"{label(name)} is the rest after this state, and starts at its own beginning: "
                "leave the state out. Only a mixture with named sources can carry the run on"
            )
        if not may_remix:
            raise ValueError(
                f"{label(name)} is the rest after this state, which needs a remix{REMIX_HINT}"
            )
        known = [part.get("fingerprint") for part in self.data[name]]
        if any(part["fingerprint"] in known for part in others):
            raise ValueError(
                f"{label(name)} starts anew, since it holds a rest, so its other corpora would "
                "repeat what was read: give after=state to each of them"
            )

    def _rename(self, old: str, new: str) -> None:
        for holder in (self._order, self._order.get("history", {})):
            if isinstance(holder.get("names"), list):
                holder["names"] = [new if name == old else name for name in holder["names"]]
        self.data[new] = self.data.pop(old)


def _drawn(stage: Stage) -> str:
    progress = Progress.read(stage)
    return f"drawn {progress.drawn:,} sequences of lap {progress.lap}"
