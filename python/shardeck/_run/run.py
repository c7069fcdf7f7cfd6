"""The one owner of a run's state."""

from typing import Any, Final

from shardeck._base import Position, Shard, changed, checks
from shardeck._orders import Order
from shardeck._plans import Batching, Layout, Plan
from shardeck._run.cursor import Cursor, EpochRequest
from shardeck._run.data import RunData
from shardeck._run.datasets import Datasets
from shardeck._run.passes import Pass, Site
from shardeck._run.ranks import Topology
from shardeck._sources import Expected
from shardeck._state import RecipeNote, SavedRun


class Run:
    """An order, its ranks and a position, shared by a sampler and all that is built on it.

    There are two cursors: the sampler's, and its loaders'. A load, a seek or `set_epoch` goes to
    both, and the sampler's follows a loader's pass. But a pass over the sampler alone, such as
    `list(loader.sampler)` on one rank, must not move the loader.
    """

    def __init__(
        self, order: Order, topology: Topology, datasets: Datasets, *, drop_last: bool, pad: bool
    ) -> None:
        self.topology: Final = topology
        self.datasets = datasets
        #: Counts loads and seeks, so that a running loop can tell that it must follow one.
        self.moves = 0
        self._flags = {"drop_last": drop_last, "pad": pad}
        shown = ((each.dataset, each.first) for each in datasets.of_sources or [datasets.whole])
        self.data = RunData().adding(order, shown)
        self.order = self.data.informed(order)
        #: The samples in a scheduled run that has been built on it.
        self.run_length: int | None = None
        self.cursors = (Cursor(is_loaders=False), Cursor(is_loaders=True))
        self._was_loaded = False

    def snapshot(self) -> "Run":
        return changed(self, cursors=tuple(map(Cursor.snapshot, self.cursors)))

    @property
    def gives_laps(self) -> bool:
        return bool(self.data.own)

    @property
    def expected(self) -> Expected:
        expected = self.data.expected
        return expected if self.order.shuffled else expected._replace(need_laps=frozenset())

    def layout(self, batching: Batching, shard: Shard) -> Layout:
        return batching.layout(shard, **self._flags)

    # Changing what is read

    def set_flag(self, name: str, value: bool) -> None:
        self._flags = self._flags | {name: value}  # a new dict, since a snapshot shares the old

    def set_dataset(self, dataset: Any) -> None:
        whole, of_sources = self.datasets
        self.datasets = Datasets(whole._replace(dataset=dataset), of_sources)
        self.note_dataset(dataset)

    def note_dataset(self, dataset: Any) -> None:
        """Takes in the sources of a dataset that all the indices point into."""
        self.data = self.data.adding(self.order, [(dataset, 0)])
        self.order = self.data.informed(self.order)

    def accept_repeats(self) -> None:
        """Lets a loaded run's data start over under a new name."""
        self.data = changed(self.data, may_start_over=True)

    def follow_recipe(self, note: RecipeNote) -> None:
        """The recipe has checked that its new sources are new."""
        self.data = changed(self.data, recipe=note, may_start_over=True)

    def follow_seed(self, seed: int) -> None:
        """Takes a host's seed for the shuffle, unless the run has its own or is under way."""
        if self._was_loaded or not self.order.shuffled or self.order.is_seeded:
            return
        if (seed := checks.seed(seed)) == self.order.seed:
            return
        if any(cursor.was_read for cursor in self.cursors):
            return
        if self.cursors[0].start.bookmark is not None:
            raise ValueError(
                f"seek was called before the framework's seed {seed} was known, and its batches "
                "belong to another order: pass the seed to the sampler"
            )
        self.order = self.order.following(seed)

    def change_order(self, **changes: Any) -> None:
        if any(getattr(self.order, name) != value for name, value in changes.items()):
            own = self.cursors[0]
            if not own.finished and (offset := own.start.offset and own.upcoming().offset):
                raise ValueError(
                    f"cannot set {changes}: position {offset} belongs to the old order"
                )
            if any(cursor.current and cursor.current.is_under_way for cursor in self.cursors):
                raise RuntimeError(
                    f"cannot set {changes} while a pass is under way: leave the loop and drop its "
                    "iterator first"
                )
            for cursor in self.cursors:
                cursor.forget_order()
        is_seeded = self.order.is_seeded or "seed" in changes
        self.order = self.order.replace(**changes, is_seeded=is_seeded)

    # Moving the position

    def set_epoch(self, epoch: int, *, on_loader: bool = False) -> None:
        for cursor in self.cursors:
            cursor.request = EpochRequest(epoch, on_loader)

    def follow_host(self, owner: int, count: int) -> None:
        """Notes a host's own count of passes over the sampler."""
        self.cursors[0].host_count = (owner, count)

    def load(self, state: object, batching: Batching, remix: bool) -> Batching:
        """Returns the batching that continues the saved run. A refused load changes nothing."""
        saved, remix = SavedRun(state), checks.flag("remix", remix)
        if recipe := self.data.recipe:
            recipe.check_can_load(saved)
        may_remix = remix or self.order.is_remix
        saved.hand_over(self.data.own, may_remix=may_remix, may_repack=bool(recipe))
        data = self.data.expecting(saved, remix)
        # Over one dataset, a remix changes only its settings.
        remix = remix and not (data and self.order.sources is None)
        batching = batching.over(self.order.with_seed_of(saved.description))
        batching, position = batching.restore(saved.description, saved.position, remix)
        batching = batching.over(data.informed(batching.order))
        self.order, self.data, self.moves = batching.order, data, self.moves + 1
        self._was_loaded = True
        for cursor in self.cursors:
            cursor.load(position)
        return batching

    def seek(self, position: Position) -> None:
        self.moves += 1
        for cursor in self.cursors:
            cursor.seek(position)

    # Passes

    def begin(self, plan: Plan, site: Site, by_loader: bool, moves_sampler: bool) -> Pass:
        self.datasets.check_sources_unchanged()
        plan.check()
        cursor = self.cursors[by_loader]
        loaded, epoch = cursor.resuming, plan.start.epoch
        is_first = cursor.requested is not None and (not cursor.current or cursor.current.is_peek)
        if plan.order.renumbered and is_first and loaded and epoch > loaded.epoch + loaded.finished:
            raise ValueError(
                f"under this epoch_size the loaded state stands in epoch {loaded.epoch}, so epoch "
                f"{epoch} would skip data: start the epoch loop at the `epoch` that the sampler "
                "has after the load"
            )
        pass_ = cursor.begin(plan, site)
        if moves_sampler:
            self.cursors[0].catch_up_with(cursor)
        return pass_

    def is_at(self, pass_: Pass) -> bool:
        """Whether a loader's pass is the current one of both cursors."""
        own, loaders = self.cursors
        return own.current is loaders.current is pass_

    def return_to(self, pass_: Pass, *, by_loader: bool) -> None:
        """Makes a pass the current one again, after a peek in its middle."""
        for cursor in self.cursors[: 1 + by_loader]:
            cursor.return_to(pass_)

    def close(self, pass_: Pass) -> Pass:
        """Notes that a pass's iterator is gone. Returns the pass it was a peek in, or itself."""
        resumed = pass_.close()
        for cursor in self.cursors:
            if cursor.current is pass_:
                cursor.return_to(resumed)
        return resumed
