"""The stages that a saved run's corpora have been through, and how a rest carries the run on."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple, TypeAlias

from shardeck._base import checks, to_json
from shardeck._orders import REMIX_HINT, inner_description, innermost
from shardeck._plans import Scheduled
from shardeck._state import codec
from shardeck._state.descriptions import CUTTING, Data, Description, label
from shardeck._state.progress import Progress, Stage, Standing, next_lap

#: A source's name, and a dataset's number in it.
Key: TypeAlias = tuple[str, int]

NEW_LAP = "To begin a new lap, leave out after, and give the source a new name and another seed"


class RecipeNote(NamedTuple):
    """What a stage's loader saves of its recipe, and the mark of the state that it went on from."""

    json: str
    follows: tuple[str, int] | None

    def check_can_load(self, saved: "SavedRun") -> None:
        if saved.mark != self.follows and saved.mark[0] != self.json:
            raise ValueError(
                "this loader is one stage of a recipe, but the state is of another stage, another "
                "edit or no recipe: pass it to recipe.stages(state), and build that stage's loader"
            )


class SavedRun:
    """Its datasets are indexed, so that a stage takes time in proportion to its sources."""

    def __init__(self, state: object) -> None:
        self.position, self.description = codec.read(state)
        self.recipe: Any = self.description.get("recipe")
        self.data: Data = codec.pop_data(self.description)

    @property
    def mark(self) -> tuple[str, int]:
        """What tells it from a recipe's other states."""
        return to_json(self.recipe), self.position.offset

    def __getitem__(self, key: Key) -> Description:
        return self.data[key[0]][key[1]]

    def keys(self) -> Iterator[Key]:
        return ((name, at) for name, parts in self.data.items() for at in range(len(parts)))

    def _index(
        self, words: Callable[[Description], Iterable[Hashable]]
    ) -> dict[Hashable, list[Key]]:
        found = defaultdict(list)
        for key in self.keys():
            for word in words(self[key]):
                found[word].append(key)
        return dict(found)

    @cached_property
    def by_fingerprint(self) -> dict[Hashable, list[Key]]:
        return self._index(lambda part: [str(part.get("fingerprint"))])

    @cached_property
    def by_first(self) -> dict[Hashable, list[Key]]:
        return self._index(lambda part: [part.first()])

    @cached_property
    def by_file(self) -> dict[Hashable, list[Key]]:
        return self._index(lambda part: {each.file for each in part.stretches("some")})

    @cached_property
    def _by_stage(self) -> dict[Hashable, list[Key]]:
        return self._index(lambda p: enumerate(str(s.get("fingerprint")) for s in p.stages()))

    # Where it stands

    @property
    def _order(self) -> dict[str, Any]:
        is_scheduled = self.description.get("kind") == Scheduled.kind
        return inner_description(self.description) if is_scheduled else self.description

    @cached_property
    def _standing(self) -> Standing:
        return Standing(self._order, self.position.epoch, self.position.offset)

    @property
    def samples_before(self) -> int | None:
        """Its position over all epochs, or None if that counts batches."""
        if self.position.bookmark is not None:
            return None
        order = self._order if "epoch_size" in self._order else innermost(self.description)
        size = checks.integer("state's size", order.get("epoch_size", order.get("size")))
        return self.position.epoch * size + self.position.offset

    @cached_property
    def dropped(self) -> set[str]:
        """The sources that it had once, and had no more when it was saved."""
        names = innermost(self.description).get("names")
        return set(self.data).difference(map(str, names)) if isinstance(names, list) else set()

    def _progress(self, name: str, at: int) -> Progress:
        return self._standing.in_source(name, list(map(Description.size, self.data[name])), at)

    def has_drawn(self, key: Key) -> bool:
        """True too if the state cannot tell."""
        with suppress(ValueError):
            return self._progress(*key).has_begun
        return True

    def stages(self, key: Key) -> list[Stage]:
        """Those of one of its datasets, up to where the state stands."""
        part = self[key]
        try:
            if "packing" in part:
                raise ValueError("it was packed, and only a table could tell what its rows held")
            if (progress := self._progress(*key)).has_begun and part.get("wrapped"):
                raise ValueError("a Subset or another wrapper changed its indices or lost its lap")
            stage = _stage(part, progress)
        except ValueError as error:
            raise ValueError(
                f"there is no rest of {label(key[0])} in this state: {error}. {NEW_LAP}"
            ) from None
        return [*part.stages(), {field: part.get(field) for field in CUTTING} | stage]

    def reader_after(self, part: Description) -> str | None:
        """The source that has a rest of a described corpus, if any has."""
        keys = self._by_stage.get((len(part.stages()), str(part.get("fingerprint"))), ())
        return next((key[0] for key in keys if self[key].comes_after(part)), None)

    def before(self, rest: Description) -> list[Key]:
        """The datasets that a described one comes after."""
        marks = dict.fromkeys(str(stage.get("fingerprint")) for stage in rest.stages())
        keys = (key for mark in marks for key in self.by_fingerprint.get(mark, ()))
        return [key for key in keys if rest.comes_after(self[key])]

    # Carrying it on

    def hand_over(self, own: Data, *, may_remix: bool, may_repack: bool) -> None:
        """Renames each source whose name a rest or a new packing takes over as a new source."""
        taken_over = []
        for name, parts in own.items():
            kept = list(map(Description.bare, self.data.get(name, ())))
            rests = [part for part in parts if "after" in part and part.bare() not in kept]
            for part in (part for part in parts if "rest" in part and part.bare() in kept):
                self._check_rest_was_read_once((name, kept.index(part.bare())))
            if name in [source for rest in rests for source in self._sources_before(name, rest)]:
                self._check_may_take_over(name, [p for p in parts if p not in rests], may_remix)
                taken_over.append(name)
            elif may_repack and kept and "packing" in parts[0] and parts[0].bare() not in kept:
                taken_over.append(name)
        if taken_over:
            self._rename(taken_over, {*own, *self._order.get("history", self._order)["names"]})

    def _check_rest_was_read_once(self, key: Key) -> None:
        """Without the field "rest", a run drew the same rest in every lap."""
        try:
            lap, drawn, order_seed, *_ = self._progress(*key)
        except ValueError:
            return
        if "rest" not in self[key] and order_seed is not None and (lap, drawn) > (1, 0):
            raise ValueError(
                f"in this state, {label(key[0])} has been repeating its rest, as it did in earlier "
                "releases. To go on with whole laps, begin another stage: give after= this state"
            )

    def _sources_before(self, name: str, rest: Description) -> list[str]:
        """Those that a rest comes after, if it comes straight after one: this state's own."""
        keys = self.before(rest)
        for key in keys:
            if len(self[key].stages()) + 1 == len(rest["after"]):
                self._check_is_next(name, rest["after"][-1], key)
                return [source for source, _ in keys]
        return []

    def _check_is_next(self, name: str, then: Stage, key: Key) -> None:
        if (here := self.stages(key)[-1]) != then:
            raise ValueError(
                f"{label(name)} is the rest after another state, in which {label(key[0])} had "
                f"{_drawn(then)}. In this one it has {_drawn(here)}: give after= the state at "
                "which the earlier stage ended, and load that or a later one. To roll back into "
                "the earlier stage, build that stage's loader"
            )
        if reader := self.reader_after(self[key]):
            raise ValueError(
                f"{label(name)} is a rest of {label(key[0])}, but this state's {label(reader)} "
                "has already read on from there. To resume that stage, keep its name, files, "
                "seq_len and seed. To begin another, as for new files or if an earlier release "
                "began it at a lap's end, give after= this state"
            )

    def _check_may_take_over(self, name: str, others: list[Description], may_remix: bool) -> None:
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
        if any(part.get("fingerprint") in known for part in others):
            raise ValueError(
                f"{label(name)} starts anew, since it holds a rest, so its other corpora would "
                "repeat what was read: give after=state to each of them"
            )

    def _rename(self, names: list[str], taken: set[str]) -> None:
        new = {old: next(n for k in count(1) if (n := f"{old}@{k}") not in taken) for old in names}
        for holder in (self._order, self._order.get("history", {})):
            if isinstance(holder.get("names"), list):
                holder["names"] = [new.get(name, name) for name in holder["names"]]
        data = {new.get(name, name): parts for name, parts in self.data.items()}
        kept = {name: vars(self)[name] for name in ("position", "description", "recipe")}
        vars(self).clear()  # The indexes have the old names.
        vars(self).update(kept, data=data)


def _stage(part: Description, progress: Progress) -> Stage:
    """A lap that has just ended is still the current one, so that new files come first."""
    size, whole = part.size(), {}
    draws = progress.lap * size + progress.drawn
    if draws and (later := next_lap(part.stages(), part.get("seed"))):
        rows = checks.integer("the rest of a state's corpus", part.get("rest", size))
        if "rest" not in part or progress.order_seed is None:  # Each lap was the first again.
            draws = min(draws, size)
        if draws < rows:
            return progress.as_stage()
        size, whole = part.lap_size() or 1, {"whole": True}
        progress, draws = later, later.lap * size + draws - rows
    lap = max(draws - 1, 0) // size
    return progress._replace(lap=lap, drawn=draws - lap * size).as_stage() | whole


def _drawn(stage: Stage) -> str:
    progress = Progress.read(stage)
    return f"drawn {progress.drawn:,} sequences of lap {progress.lap}"
