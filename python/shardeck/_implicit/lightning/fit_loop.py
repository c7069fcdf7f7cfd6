"""Lightning's fit loop, as one of its training loaders finds it on the call stack."""

# ruff: noqa: SLF001 (the loop has no public way to show its loaders, or to correct its counts)

from collections.abc import Iterator
from typing import Any

from shardeck._base import Position
from shardeck._implicit.host import Hosted, dealer_of, layout_of
from shardeck._implicit.lightning.host import TRAINERS
from shardeck._implicit.stack import NEAR, caller, callers
from shardeck._plans import Plan
from shardeck._run import Dealer

FIT_LOOPS = tuple(f"{package}.loops.fit_loop" for package in TRAINERS)


class Training:
    """Our loader, or one of another make over our sampler, in the fit loop that trains on it."""

    def __init__(self, loop: Any, slot: int, hosted: Hosted, unit: int) -> None:
        self.loop, self.trainer, self.slot = loop, loop.trainer, slot
        self.loader, self.hosted, self.dealer = loaders_of(loop)[slot], hosted, dealer_of(hosted)
        #: How many of the dealer's steps make a batch.
        self.unit = unit
        self.batches = loop.epoch_loop.batch_progress
        self.is_alone = len(loaders_of(loop)) == 1

    @property
    def counted(self) -> int:
        """The batches of this epoch that Lightning has trained on."""
        return int(self.batches.current.processed)

    @property
    def is_short(self) -> bool:
        return bool(len(self.loader) < self.loop.max_batches)

    @property
    def goes_round(self) -> bool:
        """Whether it starts over beside a longer loader, so Lightning's epoch is not its own."""
        return self.is_short and self.loop._combined_loader._mode == "max_size_cycle"

    @property
    def has_foreign_peer(self) -> bool:
        """Whether some other loader of the loop has no sampler of ours."""
        return len(loaders_of(self.loop)) > len(list(trainings_of(self.loop)))

    def plan_from(self, position: Position) -> Plan:
        return self.dealer.batching.plan(layout_of(self.hosted), position)

    def batches_before(self, position: Position) -> int:
        """How many of a whole epoch's batches a pass from there leaves out."""
        if not position.offset:
            return 0
        rest, odd = divmod(self.plan_from(position).steps, self.unit)
        return len(self.loader) - rest - bool(odd and not self.loader.batch_sampler.drop_last)

    def iterate_again(self) -> None:
        self.loop._combined_loader._iterator.iterators[self.slot] = iter(self.loader)

    def recount(self, counted: int) -> None:
        shift, current = counted - self.counted, self.batches.current
        for name, count in current.state_dict().items():
            setattr(current, name, count + shift)
        self.batches.is_last_batch = counted >= self.loop.max_batches

    def recount_in_fetch(self, counted: int) -> None:
        self.loop._data_fetcher.fetched += counted - self.counted
        self.recount(counted)

    def begin_at(self, counted: int) -> None:
        """Makes the epoch that is about to run go on after so many batches."""
        if counted and not self.loop.epoch_loop.restarting:
            self.batches.reset_on_run()
            self.loop.epoch_loop.restarting = True
            self.loop.epoch_loop.update_restart_stage()
        self.recount(counted)

    def leave_epoch(self) -> None:
        """Keeps a resumed loop from training on in an epoch that is over, or counting it twice."""
        loop = self.loop
        if is_closed(loop):  # Under max_steps, Lightning restarts even that.
            loop._restarting = loop.epoch_loop.restarting = False
        elif loop.epoch_loop.restarting:
            # It knows the end only by its count, but the data or the batch size may have changed.
            self.recount(loop.max_batches)
            loop._data_fetcher.done = not loop.epoch_loop.restarted_on_train_batch_end


def is_closed(loop: Any) -> bool:
    """Whether Lightning has counted the latest epoch, as it does when a run stops inside one."""
    epochs = loop.epoch_progress.current
    return bool(epochs.processed >= epochs.started)


def has_failed(batches: Any) -> bool:
    """Whether Lightning's progress in batches shows one that was fetched but not trained on."""
    return bool(batches.current.ready > batches.current.processed)


def loaders_of(loop: Any) -> list[Any]:
    return [] if loop._combined_loader is None else list(loop._combined_loader.flattened)


def trainings_of(loop: Any) -> Iterator[Training]:
    for slot, loader in enumerate(loaders_of(loop)):
        batches = getattr(loader, "batch_sampler", None)
        inner, unit = getattr(loader, "sampler", None) if batches is None else batches, 1
        if type(inner).__name__ == "BatchSampler":  # torch's or torchdata's
            inner, unit = inner.sampler, inner.batch_size  # type: ignore[union-attr]
        if isinstance(hosted := loader if isinstance(loader, Hosted) else inner, Hosted):
            yield Training(loop, slot, hosted, unit)


def training_in(method: str, dealer: Dealer, depth: int = NEAR) -> Training | None:
    """The training of a loader over this dealer's run, if that method of the fit loop calls."""
    frame = caller(method, *FIT_LOOPS, depth=depth)
    trainings = trainings_of(frame.f_locals["self"]) if frame else ()
    return next((each for each in trainings if each.dealer.run is dealer.run), None)


def fetching(dealer: Dealer) -> Training | None:
    """The loader's training, if the batch is for that. A hook or validation may read one too."""
    frames = list(callers(*(f"{package}.loops" for package in TRAINERS)))
    modules = [frame.f_globals["__name__"].rpartition(".")[2] for frame in frames]
    if modules[:1] != ["fetchers"] or "evaluation_loop" in modules or "fit_loop" not in modules:
        return None
    trainings = trainings_of(frames[modules.index("fit_loop")].f_locals["self"])
    return next((each for each in trainings if each.dealer is dealer), None)
