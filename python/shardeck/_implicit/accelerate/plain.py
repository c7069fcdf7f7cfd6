"""Staying right under plain `accelerator.prepare`, which shards every loader it is given."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

from torch.utils.data import IterableDataset

from shardeck._base import checks
from shardeck._implicit.accelerate import checkpoints, gathering, lookups, schedulers
from shardeck._implicit.accelerate.lookups import HELPER, accelerator_calling, kind_of, refusal
from shardeck._implicit.accelerate.wrapper import Wrapper, foreign
from shardeck._implicit.host import Host, Hosted, check_accumulation, dealer_of
from shardeck._implicit.stack import NEAR, caller, callers
from shardeck._run import Dealer, LoaderDealer, Pass

# The dealers of scheduled runs, until `accumulate` has been checked against their pass.
_UNCHECKED: "WeakKeyDictionary[Dealer, None]" = WeakKeyDictionary()


class Plain(Host):
    """Also where no host calls: a loader may yet be prepared, or be read under `accumulate`."""

    def length(self, dealer: Dealer) -> int:
        wrapper = None if dealer.in_loader else _wrapper(dealer)
        schedulers.note_length(dealer.run)
        return super().length(dealer) if wrapper is None else wrapper.length()

    def set_epoch(self, dealer: Dealer, epoch: int) -> None:
        frames = callers("accelerate", depth=NEAR)
        generators = (f for f in frames if f.f_code.co_flags & inspect.CO_GENERATOR)
        if any(_path(frame.f_locals.get("self"), dealer) for frame in generators):
            # It is a prepared loader's own count of passes, which `Wrapper.open` follows. A
            # dispatcher opens a pass on one process only, but all should refuse a bad one.
            _wrapper(dealer)
        else:
            super().set_epoch(dealer, epoch)

    def open(self, dealer: Dealer) -> tuple[Pass, Iterator[Iterable[Any]]]:
        if wrapper := _wrapper(dealer):
            return wrapper.open()
        _watch_accumulate(dealer)
        return super().open(dealer)

    def before_pass(self, dealer: LoaderDealer) -> bool:
        _watch_accumulate(dealer)
        return True

    def note_inspection(self, dealer: LoaderDealer) -> None:
        functions = [frame.f_code.co_name for frame in callers("accelerate", depth=2)]
        if "prepare_data_loader" in functions or "skip_first_batches" in functions:
            _refuse_updates(dealer)
            if dealer.seeds_samples:
                raise refusal("accelerate's own loader would lose seed_samples=True")
        if "prepare_data_loader" not in functions:
            return
        dealer.batch_dealer.read_ahead = dealer.read_ahead
        is_lost = dealer.reads_by_ranges and dealer.read_ahead != 0
        is_rebuilt = any(callers("shardeck.integrations.transformers"))  # as a loader of ours
        if is_lost and not dealer.why_replaced and not is_rebuilt:
            checks.warn(
                "accelerate's own loader does not read ahead, so every batch will wait for "
                f"storage: use {HELPER}, or pass read_ahead=0 if that is meant"
            )
        dealer.why_replaced = (
            "accelerator.prepare replaced this loader with its own, so this one does not know "
            f"what the loop has received. Use accelerator.save_state, or {HELPER}"
        )


def _refuse_updates(dealer: Dealer) -> None:
    if dealer.scheduled:
        raise refusal(
            "accelerate's own loader reads ahead, so neither accumulate nor a checkpoint could "
            "follow a ScheduledBatchSampler's updates"
        )


def note_type_check(sampler: Hosted) -> None:
    """`prepare` asks what class a sampler has. Under torch's loader, it asks nothing else of it."""
    if frame := caller("prepare_data_loader", "accelerate.data_loader", depth=1):
        run, given = dealer_of(sampler).run, frame.f_locals
        # A mesh with one data replica leaves no trace on the loader that comes out.
        if given["torch_device_mesh"] and given["num_processes"] == 1:
            run.topology.adopt(1, 0, is_binding=True)
        if given["data_seed"] is not None:
            run.follow_seed(given["data_seed"])
        if accelerator := accelerator_calling():
            schedulers.note_preparation(run, accelerator)
            gathering.join(accelerator)
            checkpoints.join(accelerator)


def _path(owner: object, dealer: Dealer) -> list[Any]:
    """The objects from `owner` down to the dealer's sampler, or nothing if there is no chain."""
    links = lookups.links_of(owner)
    return links if links and dealer_of(links[-1]) is dealer.sampler_dealer else []


def _wrapper(dealer: Dealer) -> Wrapper | None:
    """What accelerate has put around the dealer's sampler, if that is who is calling."""
    path: list[Any] = []
    topology = dealer.run.topology
    for frame in callers("accelerate"):
        owner: Any = frame.f_locals.get("self")
        kind, found = kind_of(owner), _path(owner, dealer)
        if kind and isinstance(owner, Iterable):  # and not, say, accelerate's launcher
            lookups.check_slicing(sys.modules["accelerate.data_loader"].BatchSamplerShard)
        if found and kind:
            path = max(path, found, key=len)
        elif kind == "BatchSamplerShard":
            raise foreign(getattr(owner, "batch_sampler", None))
        elif kind in ("IterableDatasetShard", "DataLoaderDispatcher"):
            if isinstance(owner.dataset, IterableDataset) and topology.resolve().replicas > 1:
                raise ValueError(
                    "accelerate shards this IterableDataset, and so does the shardeck sampler in "
                    "it: give the sampler num_replicas=1, or do not prepare the loader"
                )
            if kind == "DataLoaderDispatcher" and topology.resolve().replicas > 1:
                raise foreign(getattr(owner, "batch_sampler", None))
    if not path:
        return None
    _refuse_updates(dealer)
    return Wrapper(path, dealer)


def _watch_accumulate(dealer: Dealer) -> None:
    module = sys.modules.get("accelerate.state")
    # All GradientStates share their attributes, and `accumulate` calls this one.
    if module and dealer.scheduled and (shared := module.GradientState._shared_state):  # noqa: SLF001
        shared["_set_sync_gradients"], _UNCHECKED[dealer] = _set_sync_gradients, None


def _set_sync_gradients(sync_gradients: bool) -> None:
    state = sys.modules["accelerate.state"].GradientState()
    type(state)._set_sync_gradients(state, sync_gradients)  # noqa: SLF001
    accelerator = accelerator_calling() if _UNCHECKED else None
    if accelerator is None or "accumulate" in vars(accelerator):  # which the helper has replaced
        return
    but = f"accelerator.accumulate goes by gradient_accumulation_steps={state.num_steps}"
    for dealer in list(_UNCHECKED):
        if (running := dealer.cursor.current) is not None and running.is_open:
            check_accumulation(running.plan, state.num_steps, f"{but}: use {HELPER}")
        del _UNCHECKED[dealer]
