"""A recipe, and the loaders of its stages."""

import os
from collections.abc import Mapping
from typing import Any, cast

from shardeck._base import checks, to_json
from shardeck._corpus import contents_of, take_fingerprints
from shardeck._implicit import dealer_of
from shardeck._plans import BatchSchedule, Scheduled
from shardeck._recipes import Leg, OpenRecipe, legs_of
from shardeck._run import LoaderDealer
from shardeck._sources import SequenceSource
from shardeck._state import RecipeNote, SavedRun
from shardeck._torch.batch_samplers import ScheduledBatchSampler
from shardeck._torch.datasets import Sequences, sequences_of
from shardeck._torch.loader.loader import DataLoader
from shardeck._torch.mixture import MixtureSampler

# Epochs only cut a mixture's stream. With one size for all stages, no sample's seed moves.
_EPOCH_SIZE = 2**20
_RANKS = ("num_replicas", "rank", "group")


class Recipe:
    """A model's sources and stages, planned in tokens. It opens every source at once.

    Args:
        recipe: A YAML file's path or URL, or a dict with the same keys.
        scale: For a proxy run, the share to take of each stage's tokens and of each source. So each
            source repeats as often as in the full run.
        storage_options: As for `Corpus`, for the file and all its sources. Credentials go here or
            in the environment, since the file must not hold them.
    """

    def __init__(
        self,
        recipe: str | os.PathLike[str] | Mapping[str, Any],
        scale: float = 1,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._open = OpenRecipe(recipe, scale, storage_options)
        parts = (
            part for each in self._open.sources.values() for part in (each.train, each.held_out)
        )
        take_fingerprints(contents_of(part) for part in parts if part)

    def __setattr__(self, name: str, value: Any) -> None:
        checks.refuse_if_ignored(self, name, value)
        super().__setattr__(name, value)

    def stages(self, state: Mapping[str, Any] | None = None) -> list["Stage"]:
        """The stages that are still to run after a loader's latest state, or else all of them.

        It plans them all before it returns. So it raises at once if any of them cannot run, or if
        the recipe contradicts what the state has been through.
        """
        stages: list[Stage] = []
        for leg in legs_of(self._open, state):
            stages.append(Stage(self._open, leg, stages[-1] if stages else state and dict(state)))
        return stages

    def __repr__(self) -> str:
        names = ", ".join(stage.name for stage in self._open.stages)
        return f"<Recipe of {len(self._open.sources):,} sources, with the stages {names}>"


class Stage:
    """One stage of a recipe's run, from `Recipe.stages`."""

    __slots__ = ("_before", "_dealer", "_leg", "_recipe")

    def __init__(self, recipe: OpenRecipe, leg: Leg, before: Any) -> None:
        self._recipe, self._leg = recipe, leg
        #: The stage before it, the state that it goes on from, or None.
        self._before = before
        #: Its latest loader's.
        self._dealer: LoaderDealer | None = None

    @property
    def name(self) -> str:
        """Its name in the recipe."""
        return self._leg.stage.name

    @property
    def seq_len(self) -> int:
        """The length of its sequences."""
        return self._leg.stage.seq_len

    @property
    def updates(self) -> range:
        """All of its optimizer updates, also after a resume. They count on across stages."""
        return self._leg.updates

    @property
    def schedule(self) -> BatchSchedule:
        """The sequences in each of the run's updates, up to this stage's end."""
        return self._leg.schedule

    @property
    def sources(self) -> list[str]:
        """The names of those that it reads, each at the number that a batch's "source" has."""
        return list(self._leg.uses)

    def loader(
        self,
        batch_size: int | None,
        *,
        style: str = "plain",
        varlen: bool = False,
        source_key: str | None = "source",
        **options: Any,
    ) -> DataLoader[Any]:
        """The loader of its updates that are still to run. Its state resumes the whole recipe.

        Args:
            batch_size: Sequences in one rank's batch. An update is as many batches as it takes;
                with None, it is one.
            style: As for `Sequences`.
            varlen: As for `Sequences`.
            source_key: The key under which a batch has each row's source, or None to leave it out.
            **options: `DataLoader`'s, such as `num_workers`, `device` and `group`.
        """
        if self._dealer and self._leg.start < (update := self._next_update()) < self.updates.stop:
            raise RuntimeError(
                f"a loader of stage {self.name!r} is at update {update:,}, and another would begin "
                f"again at {self._leg.start:,}: pass a saved state to recipe.stages(state)"
            )
        state, ranks = self._state_at_start(), {key: options.pop(key, None) for key in _RANKS}
        mix = self._mixture(state and SavedRun(state), style, varlen, ranks)
        balance = self.name in self._recipe.balanced
        batches = ScheduledBatchSampler(
            mix, batch_size, self.schedule, self.updates.stop, balance=balance
        )
        loader: DataLoader[Any] = DataLoader(
            mix.concat(source_key), batch_sampler=batches, **options
        )
        if state is not None:
            loader.load_state_dict(state, remix=True)
        self._dealer = cast(LoaderDealer, dealer_of(loader))
        return loader

    def validation(
        self, batch_size: int, *, style: str = "plain", varlen: bool = False, **options: Any
    ) -> dict[str, DataLoader[Any]]:
        """For each of the recipe's sources that holds something out, a loader of that, in order.

        The arguments are those of `loader`. Pass the results through `gather`, so that each
        sequence counts once on any number of ranks.
        """
        loaders: dict[str, DataLoader[Any]] = {}
        for name, source in self._recipe.sources.items():
            if source.held_out is not None:
                cutting = source.for_validation(source.held_out, self.seq_len)
                data = sequences_of(SequenceSource(style, varlen, *cutting))
                loaders[name] = DataLoader(data, batch_size, **options)
        return loaders

    def _mixture(
        self, run: SavedRun | None, style: str, varlen: bool, ranks: dict[str, Any]
    ) -> MixtureSampler:
        sources: dict[str, Sequences] = {}
        limits = {}
        for name, use in self._leg.uses.items():
            source, stages = self._recipe.sources[name], []
            first_lap = use.before.rest.laps if source.packing else 0
            if run and name in run.data and not source.packing:
                saved = run[name, 0]
                is_same = (saved.number("seq_len"), saved.counts()) == (
                    self.seq_len,
                    use.before.counts,
                )
                stages = saved.stages() if is_same else run.stages((name, 0))
            cutting = source.for_training(self.seq_len, stages, first_lap)
            sources[name] = sequences_of(SequenceSource(style, varlen, *cutting))
            limits[name] = source.max_laps and max(float(source.max_laps - first_lap), 0)
        weights = [use.weight for use in self._leg.uses.values()]
        mix = MixtureSampler(
            sources, weights, _EPOCH_SIZE, max_laps=limits, seed=self._recipe.seed, **ranks
        )
        dealer_of(mix).run.follow_recipe(
            RecipeNote(to_json(self._leg.note), run.mark if run else None)
        )
        return mix

    def _state_at_start(self) -> Any:
        if not isinstance(before := self._before, Stage):
            return before
        return Stage._state_at_end(before)

    def _state_at_end(self) -> dict[str, Any]:
        if self._dealer is None or self._next_update() < self.updates.stop:
            raise RuntimeError(
                f"stage {self.name!r} stands at update {self._next_update():,} of "
                f"{self.updates.stop:,}, and the next stage would leave out the rest: build each "
                "loader once the one before has ended, and if you leave a loop early, leave the "
                "loop over stages too. To pass a stage over, call its loader's skip(stage.updates)"
            )
        end = cast(Scheduled, self._dealer.batching).start_of(self.updates.stop, None)
        return self._dealer.state_at(end)

    def _next_update(self) -> int:
        """That of its latest loader, but for those that are skipped."""
        if self._dealer is None:
            return self._leg.start
        # torch's loader, or a host's, may have read the batch sampler in its place.
        dealers = self._dealer, self._dealer.batch_dealer
        start = max((each.next_start() for each in dealers), key=lambda at: at.offset)
        return cast(Scheduled, self._dealer.batching).standing_at(start).next_update(start)

    def __repr__(self) -> str:
        return f"<Stage {self.name!r}: updates {self.updates.start:,} to {self.updates[-1]:,}>"
