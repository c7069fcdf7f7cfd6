"""Staying right under plain `accelerator.prepare`, which shards every loader it is given."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from shardeck._base import warn
from shardeck._implicit.accelerate import checkpoints, gathering, schedulers
from shardeck._implicit.accelerate.lookups import (
    HELPER,
    accelerator_calling,
    check_slicing,
    kind_of,
    links_of,
)
from shardeck._implicit.accelerate.unprepared import Unprepared
from shardeck._implicit.accelerate.wrapper import Wrapper, foreign, refusal
from shardeck._implicit.host import Host, Hosted, dealer_of
from shardeck._implicit.stack import NEAR, callers
from shardeck._plans import Scheduled
from shardeck._run import Dealer, LoaderDealer, Pass


class PlainPrepare(Unprepared):
    def for_scheduled_run(self, run: Scheduled) -> Host:
        return _RefusingUpdates()

    def _check_can_wrap(self) -> None: ...

    def _wrapper(self, dealer: Dealer) -> Wrapper | None:
        if not (path := _wrapping(dealer)):
            return None
        self._check_can_wrap()
        return Wrapper(path, dealer)

    def length(self, dealer: Dealer) -> int:
        wrapper = None if dealer.in_loader else self._wrapper(dealer)
        schedulers.note_length(dealer.run)
        return super().length(dealer) if wrapper is None else wrapper.length()

    def set_epoch(self, dealer: Dealer, epoch: int) -> None:
        if any(
            frame.f_code.co_flags & inspect.CO_GENERATOR
            and _path(frame.f_locals.get("self"), dealer)
            for frame in callers("accelerate", depth=NEAR)
        ):
            # It is a prepared loader's own count of passes, which `Wrapper.open` follows. A
            # dispatcher opens a pass on one process only, but all should refuse a bad one.
            self._wrapper(dealer)
        else:
            super().set_epoch(dealer, epoch)

    def open(self, dealer: Dealer) -> tuple[Pass, Iterator[Iterable[Any]]]:
        wrapper = self._wrapper(dealer)
        return super().open(dealer) if wrapper is None else wrapper.open()

    def note_inspection(self, dealer: LoaderDealer) -> None:
        for frame in callers("accelerate", depth=2):
            if frame.f_code.co_name in ("prepare_data_loader", "skip_first_batches"):
                self._check_can_wrap()
                if dealer.seeds_samples:
                    raise refusal("accelerate's own loader would lose seed_samples=True")
            if frame.f_code.co_name == "prepare_data_loader":
                _hand_over_read_ahead(dealer)
                dealer.why_replaced = (
                    "accelerator.prepare replaced this loader with its own, so this one does not "
                    f"know what the loop has received. Use accelerator.save_state, or {HELPER}"
                )


class _RefusingUpdates(PlainPrepare):
    def _check_can_wrap(self) -> None:
        raise refusal(
            "accelerate's own loader reads ahead, so neither accumulate nor a checkpoint could "
            "follow a ScheduledBatchSampler's updates"
        )


def _hand_over_read_ahead(dealer: LoaderDealer) -> None:
    dealer.batch_dealer.read_ahead = dealer.read_ahead
    is_lost = dealer.read_stats is not None and dealer.read_ahead != 0
    # Our Trainer will build a loader of ours in turn.
    if (
        is_lost
        and not dealer.why_replaced
        and not any(callers("shardeck.integrations.transformers"))
    ):
        warn(
            "accelerate's own loader does not read ahead, so every batch will wait for storage: "
            f"use {HELPER}, or pass read_ahead=0 if that is meant"
        )


def note_type_check(sampler: Hosted) -> None:
    """`prepare` asks what class a sampler has. Under torch's loader, it asks nothing else of it."""
    for frame in callers("accelerate.data_loader", depth=1):
        if frame.f_code.co_name != "prepare_data_loader":
            return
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


def is_skipping_batches() -> bool:
    """Whether `skip_first_batches` is reading a loader's attributes, in order to replace it."""
    frames = callers("accelerate", depth=3)
    return any(frame.f_code.co_name == "skip_first_batches" for frame in frames)


def _path(owner: object, dealer: Dealer) -> list[Any]:
    """The objects from `owner` down to the dealer's sampler, or nothing if there is no chain."""
    links = links_of(owner)
    return links if links and dealer_of(links[-1]) is dealer.sampler_dealer else []


def _wrapping(dealer: Dealer) -> list[Any]:
    """What accelerate has put around the dealer's sampler, if that is who is calling."""
    path: list[Any] = []
    topology = dealer.run.topology
    for frame in callers("accelerate"):
        owner = frame.f_locals.get("self")
        kind, found = kind_of(owner), _path(owner, dealer)
        if kind and isinstance(owner, Iterable):  # and not, say, accelerate's launcher
            check_slicing(sys.modules["accelerate.data_loader"].BatchSamplerShard)
        if found and kind:
            path = max(path, found, key=len)
        elif kind == "BatchSamplerShard":
            raise foreign(getattr(owner, "batch_sampler", None))
        elif _shards_a_stream(owner) and topology.resolve().replicas > 1:
            raise ValueError(
                "accelerate shards this IterableDataset, and so does the shardeck sampler in it: "
                "give the sampler num_replicas=1, or do not prepare the loader"
            )
        elif kind == "DataLoaderDispatcher" and topology.resolve().replicas > 1:
            raise foreign(getattr(owner, "batch_sampler", None))
    return path


def _shards_a_stream(owner: Any) -> bool:
    shards = kind_of(owner) in ("IterableDatasetShard", "DataLoaderDispatcher")
    return shards and isinstance(owner.dataset, IterableDataset)
