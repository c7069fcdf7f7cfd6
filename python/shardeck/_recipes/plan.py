"""The rest of a recipe's run: each stage's updates, and what it takes from each source."""

import hashlib
import math
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from shardeck._base import to_json
from shardeck._orders import History, from_position
from shardeck._plans import BatchSchedule
from shardeck._recipes import shaping
from shardeck._recipes.opening import OpenRecipe
from shardeck._recipes.past import Past
from shardeck._recipes.readings import Reading, cut_for, draws_before
from shardeck._recipes.spec import StageSpec

# The rows that a stage may add to a source's exact share. A mixture errs by less than 3.4, and a
# new length loses less than 2. Small sources first try for less, since a row is much to them.
_MARGINS, _MARGIN_OF_A_LAP = (0.5, 1.5, 6), 1 / 2000
_NO_SHARE = 1e-15


class Use(NamedTuple):
    """What a stage takes from one source."""

    #: Of draws, in the mixture.
    weight: float
    #: A row's, on average.
    real_tokens: float
    before: Reading
    after: Reading
    #: Whether it is packed, and leaves a lap unfinished.
    is_new_lap: bool

    @property
    def tokens(self) -> int:
        return round((self.after.draws - self.before.draws) * self.real_tokens)


class Leg(NamedTuple):
    """What is still to run of one stage."""

    stage: StageSpec
    #: All of the stage's, of which those from `start` on are still to run.
    updates: range
    start: int
    #: The whole run's, up to this stage's end.
    schedule: BatchSchedule
    uses: dict[str, Use]
    #: What its loader's state says of the recipe. It is part of the state format.
    note: dict[str, Any]

    @property
    def rows(self) -> int:
        start, end = map(self.schedule.samples_before, (self.start, self.updates.stop))
        return end - start

    @property
    def tokens(self) -> int:
        return self.rows * self.stage.seq_len

    @property
    def sizes(self) -> list[tuple[int, int]]:
        """Its own entries of the schedule."""
        return from_position(list(self.schedule), self.start)


def legs_of(recipe: OpenRecipe, state: object = None) -> list[Leg]:
    (past := Past(state)).check(recipe)
    legs, digest = _timed(recipe, past), _digest(recipe)
    # Shaped again from here, an unchanged file would get slightly other weights.
    if past.note and past.plan == digest:
        legs, factors = _filled(recipe, past, legs, past.factors), past.factors
    else:
        legs, factors = _shaped(recipe, past, legs)
    whole = {"scale": float(recipe.scale), "plan": digest, "lowered": factors}
    firsts = {stage.name: first for stage, first in past.stages}
    readings, noted = past.readings, []
    for leg in legs:
        firsts = firsts | {leg.stage.name: leg.updates.start}
        readings = readings | {name: use.after for name, use in leg.uses.items()}
        stages = [
            s._asdict() | {"first_update": firsts[s.name]}
            for s in recipe.stages
            if s.name in firsts
        ]
        sources = {name: _noted(recipe, name, readings[name]) for name in sorted(readings)}
        noted.append(leg._replace(note=whole | {"stages": stages, "sources": sources}))
    return noted


def _noted(recipe: OpenRecipe, name: str, reading: Reading) -> dict[str, Any]:
    source = recipe.sources[name]
    settings = {key: value for key, value in source.settings.items() if value is not None}
    return settings | ({"first_lap": reading.rest.laps} if source.packing else {})


def _digest(recipe: OpenRecipe) -> str:
    """Of all that the shaping depends on."""
    read = (recipe.sources[name] for name in sorted({n for s in recipe.stages for n in s.weights}))
    sources = [
        (
            len(each.train),
            each.train.num_tokens,
            str(each.max_laps),
            each.packing and each.packing[:2],
        )
        for each in read
    ]
    return hashlib.blake2b(to_json([recipe.stages, sources]).encode(), digest_size=8).hexdigest()


def _timed(recipe: OpenRecipe, past: Past) -> list[Leg]:
    """With no sources yet."""
    update, legs = past.update, []
    sizes = [(first, size) for first, size in past.schedule if first < update]
    for number, stage in enumerate(recipe.stages):
        first = past.stages[number][1] if number < len(past.stages) else update
        if number + 1 < len(past.stages):
            continue
        done = past.tokens_since(first, stage.seq_len) if first < update else 0
        if runs := stage.updates_after(done, recipe.scale):
            *starts, end = accumulate((count for count, _ in runs), initial=update)
            sizes += zip(starts, (size for _, size in runs), strict=True)
            legs.append(Leg(stage, range(first, end), update, BatchSchedule(sizes), {}, {}))
            update = end
        elif not done:
            at_scale = f" at scale={float(recipe.scale):g}" * (recipe.scale != 1)
            raise recipe.origin.refusal(
                ("stages", stage.name, "tokens"),
                f"is {int(stage.tokens * recipe.scale):,}{at_scale}, which is less than one update",
            )
    return legs


def _filled(
    recipe: OpenRecipe, past: Past, legs: list[Leg], factors: dict[str, float]
) -> list[Leg]:
    """With their sources. The draws are counted by the mixture that the run will really have."""
    readings, history, filled = dict(past.readings), past.history, []
    for leg in legs:
        stage, laps = leg.stage, {}
        for name in stage.weights:
            with recipe.origin.blaming(("stages", stage.name, "weights", name)):
                laps[name] = recipe.sources[name].lap(stage.seq_len)
        weights = {
            name: share * factors.get(name, 1) * (stage.seq_len / laps[name].real_tokens)
            for name, share in stage.weights.items()
        }
        least = max(weights.values()) * _NO_SHARE
        weights = {name: weight for name, weight in weights.items() if weight > least}
        cut = {
            name: cut_for(recipe.sources[name], stage.seq_len, readings.get(name))
            for name in weights
        }
        start, end = map(leg.schedule.samples_before, (leg.start, leg.updates.stop))
        anew = {name for name in weights if cut[name] is not readings.get(name)}
        history = _remixed(history, weights, anew, start)
        draws, uses = draws_before(history, recipe.seed, end), {}
        for name, weight in weights.items():
            is_repacked = recipe.sources[name].packing and name in anew and name in readings
            is_new_lap = bool(is_repacked) and readings[name].is_inside_a_lap
            readings[name] = cut[name]._replace(draws=draws[name])
            uses[name] = Use(weight, laps[name].real_tokens, cut[name], readings[name], is_new_lap)
        filled.append(leg._replace(uses=uses))
    return filled


def _remixed(past: History | None, weights: dict[str, float], anew: set[str], cut: int) -> History:
    """A source that is cut anew takes the next id. No count depends on a size."""
    future = History([1] * len(weights), list(weights), [(0, list(weights.values()))])
    if past is None:
        return future
    names = [f"@{at}" if name in anew else name for at, name in enumerate(past.names or ())]
    return History([1] * len(names), names, past.schedule).remixed(future, cut)


def _shaped(recipe: OpenRecipe, past: Past, legs: list[Leg]) -> tuple[list[Leg], dict[str, float]]:
    asked = legs = _filled(recipe, past, legs, {})
    names = sorted({name for leg in asked for name in leg.uses})
    factors: dict[str, float] = {}
    for margin in _MARGINS:
        if not _over_their_limits(recipe, legs):
            break
        found = shaping.factors(_demand(recipe, asked, names, margin)).tolist()
        factors = {name: factor for name, factor in zip(names, found, strict=True) if factor < 1}
        legs = _filled(recipe, past, asked, factors)
    for name, laps in _over_their_limits(recipe, legs).items():
        raise _too_low(
            recipe,
            name,
            f"the run would make {laps:.6g} laps over it, and the other sources cannot take up "
            "the difference: raise it, lower the stages' tokens, or add a source",
        )
    read = past.readings.keys() | {name for leg in legs for name in leg.uses}
    for name in sorted(factors.keys() - read):
        raise _too_low(
            recipe,
            name,
            "that leaves it no share at all. A packed source begins a new lap at each new length",
        )
    return legs, factors


def _too_low(recipe: OpenRecipe, name: str, problem: str) -> ValueError:
    limit = float(recipe.sources[name].max_laps or 0)
    return recipe.origin.refusal(("sources", name, "max_laps"), f"is {limit:g}, but {problem}")


def _over_their_limits(recipe: OpenRecipe, legs: list[Leg]) -> dict[str, float]:
    """With their laps at the end."""
    return {
        name: use.after.laps
        for leg in legs
        for name, use in leg.uses.items()
        if (limit := recipe.sources[name].max_laps)
        and use.after.draws > use.after.rest.draws_within(limit)
    }


def _demand(
    recipe: OpenRecipe, asked: list[Leg], names: list[str], margin: float
) -> shaping.Demand:
    weights, laps_if_alone, margins, restarts = np.zeros((4, len(asked), len(names)))
    laps, limits = np.zeros((2, len(names)))
    for column, name in enumerate(names):
        source, latest = recipe.sources[name], None
        limits[column] = source.max_laps or math.inf
        for row, leg in enumerate(asked):
            if (use := leg.uses.get(name)) is None:
                continue
            if latest is None:
                laps[column] = use.before.laps
            rows, at = use.before.rest.lap_rows, (row, column)
            weights[at], laps_if_alone[at] = use.weight, leg.rows / rows
            margins[at] = max(margin, min(rows * _MARGIN_OF_A_LAP, _MARGINS[-1])) / rows
            restarts[at] = bool(source.packing and latest not in (None, leg.stage.seq_len))
            latest = leg.stage.seq_len
    return shaping.Demand(weights, laps_if_alone, margins, restarts > 0, laps, limits)
