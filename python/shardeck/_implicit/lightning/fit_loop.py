"""Lightning's fit loop, as one of its training loaders finds it on the call stack."""

from collections.abc import Iterator
from typing import Any

from shardeck._base import Position
from shardeck._implicit.host import Hosted, dealer_of, layout_of
from shardeck._implicit.lightning.names import TRAINERS
from shardeck._implicit.stack import NEAR, callers
from shardeck._plans import Plan
from shardeck._run import Dealer

TRAINER_LOOPS = tuple(f"{package}.loops" for package in TRAINERS)
_FIT_LOOPS = tuple(f"{loops}.fit_loop" for loops in TRAINER_LOOPS)


class Training:
    """Our loader, or one of another make over our sampler, in the fit loop that trains on it."""

    def __init__(self, loop: Any, slot: int, hosted: Hosted, unit: int) -> None:
        self.loop, self.trainer, self.slot = loop, loop.trainer, slot
        self.loader, self.hosted, self.dealer = loaders_of(loop)[slot], hosted, dealer_of(hosted)
        #: How many of the dealer's steps make a batch.
        self.unit = unit
        self.batches = loop.epoch_loop.batch_progress

    @property
    def counted(self) -> int:
        """The batches of this epoch that Lightning has trained on."""
        return int(self.batches.current.processed)

    @property
    def is_alone(self) -> bool:
        return len(loaders_of(self.loop)) == 1

    @property
    def is_short(self) -> bool:
        return bool(len(self.loader) < self.loop.max_batches)

    @property
    def goes_round(self) -> bool:
        """Whether it starts over beside a longer loader, so Lightning's epoch is not its own."""
        return self.is_short and _combined(self.loop)._mode == "max_size_cycle"  # noqa: SLF001

    def plan_from(self, position: Position) -> Plan:
        return self.dealer.batching.plan(layout_of(self.hosted), position)

    def batches_before(self, position: Position) -> int:
        """How many of a whole epoch's batches a pass from there leaves out."""
        if not position.offset:
            return 0
        rest, odd = divmod(self.plan_from(position).steps, self.unit)
        return len(self.loader) - rest - bool(odd and not self.loader.batch_sampler.drop_last)

    def iterate_again(self) -> None:
        _combined(self.loop)._iterator.iterators[self.slot] = iter(self.loader)  # noqa: SLF001


def _combined(loop: Any) -> Any:
    return loop._combined_loader  # noqa: SLF001 (the Trainer shows only what it holds)


def loaders_of(loop: Any) -> list[Any]:
    return [] if _combined(loop) is None else list(_combined(loop).flattened)


def trainings_of(loop: Any) -> Iterator[Training]:
    for slot, loader in enumerate(loaders_of(loop)):
        batches = getattr(loader, "batch_sampler", None)
        inner, unit = getattr(loader, "sampler", None) if batches is None else batches, 1
        if type(inner).__name__ == "BatchSampler":  # torch's or torchdata's
            inner, unit = inner.sampler, inner.batch_size  # type: ignore[union-attr]
        if isinstance(hosted := loader if isinstance(loader, Hosted) else inner, Hosted):
            yield Training(loop, slot, hosted, unit)


def calling(dealer: Dealer, method: str, depth: int = NEAR) -> Training | None:
    """The training of a loader over this dealer's run, if that method of the fit loop calls."""
    for frame in callers(*_FIT_LOOPS, depth=depth):
        if frame.f_code.co_name == method:
            trainings = trainings_of(frame.f_locals["self"])
            return next((each for each in trainings if each.dealer.run is dealer.run), None)
    return None


def fetching(dealer: Dealer) -> Training | None:
    """The loader's training, if the batch is for that. A hook or validation may read one too."""
    frames = list(callers(*TRAINER_LOOPS))
    modules = [frame.f_globals["__name__"].rpartition(".")[2] for frame in frames]
    if modules[:1] != ["fetchers"] or "evaluation_loop" in modules:
        return None
    loops = (f.f_locals["self"] for f, m in zip(frames, modules, strict=True) if m == "fit_loop")
    trainings = trainings_of(loop) if (loop := next(loops, None)) else ()
    return next((each for each in trainings if each.dealer is dealer), None)


def methods_running() -> list[str]:
    """The fit loop's, innermost first."""
    return [frame.f_code.co_name for frame in callers(*_FIT_LOOPS)]
