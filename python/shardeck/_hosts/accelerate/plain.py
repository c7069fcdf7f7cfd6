"""Staying right under plain `accelerator.prepare`, which shards every loader it is given."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from shardeck._base.checks import warn
from shardeck._hosts.accelerate import habits
from shardeck._hosts.accelerate.internals import HELPER, check_wrappers
from shardeck._hosts.accelerate.wrapper import Wrapper, foreign, kind_of, refusal
from shardeck._hosts.stack import NEAR, callers
from shardeck._plans.scheduled import Scheduled
from shardeck._run.host import Host, Hosted, reader_of
from shardeck._run.passes import Pass
from shardeck._run.reader import LoaderReader, Reader


class PlainPrepare(Host):
    def for_scheduled_run(self, run: Scheduled) -> Host:
        return _RefusingUpdates()

    def _check_can_wrap(self) -> None: ...

    def _wrapper(self, reader: Reader) -> Wrapper | None:
        if not (path := _wrapping(reader)):
            return None
        self._check_can_wrap()
        return Wrapper(path, reader)

    def length(self, reader: Reader) -> int:
        wrapper = None if reader.in_loader else self._wrapper(reader)
        return super().length(reader) if wrapper is None else wrapper.length()

    def set_epoch(self, reader: Reader, epoch: int) -> None:
        _check_caller()
        if any(
            frame.f_code.co_name == "__iter__" and _path(frame.f_locals.get("self"), reader)
            for frame in callers("accelerate", depth=NEAR)
        ):
            # It is a prepared loader's own count of passes, which `Wrapper.open` follows. A
            # dispatcher opens a pass on one process only, but all should refuse a bad one.
            self._wrapper(reader)
        else:
            super().set_epoch(reader, epoch)

    def open(self, reader: Reader) -> tuple[Pass, Iterator[Iterable[Any]]]:
        wrapper = self._wrapper(reader)
        return super().open(reader) if wrapper is None else wrapper.open()

    def note_inspection(self, reader: LoaderReader) -> None:
        for frame in callers("accelerate", depth=2):
            check_wrappers()
            if frame.f_code.co_name in ("prepare_data_loader", "skip_first_batches"):
                self._check_can_wrap()
                if reader.seeds_samples:
                    raise refusal("accelerate's own loader would lose seed_samples=True")
            if frame.f_code.co_name == "prepare_data_loader":
                # A mesh with one data replica leaves no trace on the loader that comes out.
                if frame.f_locals.get("torch_device_mesh") and frame.f_locals["num_processes"] == 1:
                    reader.stream.topology.adopt(1, 0, is_binding=True)
                if reader.why_replaced is None and (accelerator := _accelerator_calling()):
                    habits.note_preparation(reader, reader, accelerator)
                _hand_over_read_ahead(reader)
                reader.why_replaced = (
                    "accelerator.prepare replaced this loader with its own, so this one does not "
                    f"know what the loop has received. Use {HELPER} instead"
                )


class _RefusingUpdates(PlainPrepare):
    def _check_can_wrap(self) -> None:
        raise refusal(
            "accelerate's own loader reads ahead, so neither accumulate nor a checkpoint could "
            "follow a ScheduledBatchSampler's updates"
        )


def _hand_over_read_ahead(reader: LoaderReader) -> None:
    reader.batch_reader.read_ahead = reader.read_ahead
    is_lost = reader.read_stats is not None and reader.read_ahead != 0
    # Our Trainer will build a loader of ours in turn.
    if is_lost and not reader.why_replaced and not any(callers("shardeck._hosts.transformers")):
        warn(
            "accelerate's own loader does not read ahead, so every batch will wait for storage: "
            f"use {HELPER}, or pass read_ahead=0 if that is meant"
        )


def _accelerator_calling() -> Any:
    return next((f.f_locals.get("self") for f in callers("accelerate.accelerator")), None)


def _check_caller() -> None:
    """Only if a wrapper calls, since the helper's loop may run inside accelerate's launcher."""
    if any(isinstance(frame.f_locals.get("self"), Iterable) for frame in callers("accelerate")):
        check_wrappers()


def is_skipping_batches() -> bool:
    """Whether `skip_first_batches` is reading a loader's attributes, in order to replace it."""
    frames = callers("accelerate", depth=3)
    return any(frame.f_code.co_name == "skip_first_batches" for frame in frames)


def _path(owner: object, reader: Reader, depth: int = 8) -> list[Any]:
    """The objects from `owner` down to the reader's sampler, or nothing if there is no chain."""
    if isinstance(owner, Hosted) and reader_of(owner) is reader.sampler_reader:
        return [owner]
    for name in ("batch_sampler", "sampler") if depth and owner is not None else ():
        if rest := _path(getattr(owner, name, None), reader, depth - 1):
            return [owner, *rest]
    return []


def _wrapping(reader: Reader) -> list[Any]:
    """What accelerate has put around the reader's sampler, if that is who is calling."""
    _check_caller()
    path: list[Any] = []
    topology = reader.stream.topology
    for frame in callers("accelerate"):
        owner = frame.f_locals.get("self")
        kind, found = kind_of(owner), _path(owner, reader)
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
