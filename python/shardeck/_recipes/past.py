"""Where a recipe's saved run stands, and whether the file still agrees with what has been run."""

import math
from collections.abc import Callable
from typing import Any

from shardeck._base import checks, numerals, show
from shardeck._corpus import contents_of, starts_with
from shardeck._orders import History, inner_description, read_description
from shardeck._plans import BatchSchedule, Scheduled
from shardeck._recipes.entries import Key
from shardeck._recipes.opening import OpenRecipe
from shardeck._recipes.readings import Reading, draws_before, from_description
from shardeck._recipes.sources import OpenSource
from shardeck._recipes.spec import StageSpec
from shardeck._state import Description, SavedRun, exclusions


class Past:
    """With no state, it is that of a run which has not begun."""

    def __init__(self, state: object = None) -> None:
        self.update, self.scale = 0, 1.0
        self.schedule = BatchSchedule(1)
        self.history: History | None = None
        self.readings: dict[str, Reading] = {}
        #: Each stage that has taken an update, as the file last had it, and its first update.
        self.stages: list[tuple[StageSpec, int]] = []
        self.note: dict[str, Any] = {}
        self._run = None if state is None else SavedRun(state)
        if (run := self._run) is None:
            return
        if run.recipe is None or run.description.get("kind") != Scheduled.kind:
            raise ValueError(
                "state must be that of a recipe's stage.loader(), but it is another sampler's or "
                "loader's. To go on from it, give Sequences after=state"
            )
        try:
            self._read(run)
        except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
            raise ValueError(f"state's order is damaged: recipe is {show(run.recipe)}") from None
        if any(first > self.update for _, first in self.stages):
            raise ValueError(
                f"state was moved back to update {self.update:,}, before its own stage: pass one "
                "that was saved at that update"
            )

    def _read(self, run: SavedRun) -> None:
        self.note, self.schedule = run.recipe, BatchSchedule(run.description["schedule"])
        self.update = self.schedule.update_at(run.position.offset)
        self.scale, self.plan = float(self.note["scale"]), str(self.note["plan"])
        self.factors = {str(name): float(each) for name, each in self.note["lowered"].items()}
        self.settings = {str(name): dict(each) for name, each in self.note["sources"].items()}
        for stage in map(dict, self.note["stages"]):
            first = checks.integer("a stage's first update", stage.pop("first_update"))
            stage["batch_tokens"] = [(int(at), int(size)) for at, size in stage["batch_tokens"]]
            self.stages += [(StageSpec(**stage), first)] * (first != self.update)
        order = inner_description(run.description)
        self.seed, self.history = checks.seed(order["seed"]), read_description(order)[1]
        draws = draws_before(self.history, self.seed, run.position.offset)
        for name, settings in self.settings.items():
            first_lap = settings.pop("first_lap", 0)
            self.readings[name] = from_description(run[name, 0], first_lap, draws[name])

    def tokens_since(self, first: int, seq_len: int) -> int:
        start, end = map(self.schedule.samples_before, (first, self.update))
        return (end - start) * seq_len

    # Checking the file against it

    def check(self, recipe: OpenRecipe) -> None:
        if self._run is None:
            return
        self._origin = recipe.origin
        if float(recipe.scale) != self.scale:
            raise ValueError(
                f"scale is {float(recipe.scale):g}, but the saved run had {self.scale:g}"
            )
        self._check_same(("seed",), recipe.seed, self.seed)
        for number, (then, first) in enumerate(self.stages):
            if number >= len(recipe.stages) or recipe.stages[number].name != then.name:
                raise self._origin.refusal(
                    ("stages", str(number), "name"),
                    f"must be {then.name!r}, which the saved run has been through: keep "
                    "the stages that have begun, under their names and in their order",
                )
            self._check_stage(recipe, recipe.stages[number], then, first)
        for name in self.readings:
            if name not in recipe.sources:
                raise self._origin.refusal(
                    ("sources",),
                    f"lacks {name!r}, which the saved run has read: keep it under that name. To "
                    "stop reading it, give it no weight",
                )
            self._check_source(recipe.sources[name], self._run[name, 0])

    def _check_same(self, key: Key, now: object, then: object) -> None:
        if now != then:
            raise self._origin.refusal(
                key,
                f"is {show(now)}, but the saved run had {show(then)}: put it back",
            )

    def _check_stage(self, recipe: OpenRecipe, now: StageSpec, then: StageSpec, first: int) -> None:
        """What is under way may change from here on. What has ended may not."""
        key = ("stages", now.name)
        self._check_same((*key, "seq_len"), now.seq_len, then.seq_len)
        if then is not self.stages[-1][0]:
            self._check_same((*key, "tokens"), now.tokens, then.tokens)
            self._check_same(
                (*key, "batch_tokens"), dict(now.batch_tokens), dict(then.batch_tokens)
            )
        else:
            done = self.tokens_since(first, now.seq_len)
            so_far = f"the saved run has trained on {done:,} tokens of this stage"
            if now.tokens * recipe.scale < done:
                least = math.ceil(done / recipe.scale)
                raise self._origin.refusal(
                    (*key, "tokens"),
                    f"is {now.tokens:,}, but {so_far}: to end it here, write {least}",
                )
            new, old = (
                [entry for entry in each.batch_tokens if int(entry[0] * recipe.scale) < done]
                for each in (now, then)
            )
            has_more = bool(now.updates_after(done, recipe.scale))
            if new[:-1] != old[:-1] or new[-1][0] != old[-1][0] or (new != old and not has_more):
                raise self._origin.refusal(
                    (*key, "batch_tokens"),
                    f"begins with {dict(new)}, but {so_far} with {dict(old)}: keep those entries",
                )
            if has_more:
                return
        for name in sorted(now.weights | then.weights):
            if (share := now.weights.get(name, 0)) != (was := then.weights.get(name, 0)):
                raise self._origin.refusal(
                    (*key, "weights"),
                    f"give {name!r} {share * 100:g}%, but that stage has ended, and gave it "
                    f"{was * 100:g}%: put them back",
                )

    def _check_source(self, source: OpenSource, saved: Description) -> None:
        for option, value in source.settings.items():
            self._check_same((*source.key, option), value, self.settings[source.name].get(option))
        contents, reading = contents_of(source.train), self.readings[source.name]
        if not starts_with(contents, saved):
            raise self._origin.refusal(
                (*source.key, "path"),
                f"has other tokens than the {numerals.brief(reading.counts[1])} that the saved run "
                "had. The old files must be unchanged, and come first: in a folder, part_10 comes "
                "before part_2. Under a scale, a source can take no new files",
            )
        if source.max_laps and reading.draws > reading.rest.draws_within(source.max_laps):
            raise self._origin.refusal(
                (*source.key, "max_laps"),
                f"is {float(source.max_laps):g}, but the run has made {reading.laps:.6g} laps",
            )
        if "excluded" in saved:
            own = exclusions.record_of(source.excluded(source.train))
            with self._origin.blaming((*source.key, "exclude")):
                exclusions.continued("it", saved["excluded"], own, None)


def balanced_updates(recipe: OpenRecipe, state: object) -> Callable[[int], bool]:
    """Whether an update of a saved run lies in a stage that the file now balances."""
    balanced, stages = recipe.balanced, Past(state).note["stages"]

    def is_balanced(update: int) -> bool:
        return [each["name"] for each in stages if each["first_update"] <= update][-1] in balanced

    return is_balanced


def scale_of(state: object) -> float:
    return Past(state).scale
