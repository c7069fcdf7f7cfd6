"""Warnings as a loader is prepared, in scripts that cannot be told from right ones."""

from typing import Any
from weakref import WeakKeyDictionary, ref

from shardeck._base.checks import warn
from shardeck._hosts.seeds import check_seed
from shardeck._run.reader import Reader

_COUNTED_EARLY: "WeakKeyDictionary[Reader, ref[Any]]" = WeakKeyDictionary()


def note_preparation(given: Reader, prepared: Reader, accelerator: Any) -> None:
    """A loader is being prepared. A scheduler may be prepared only later."""
    check_seed(given, "data_seed", getattr(accelerator.dataloader_config, "data_seed", None))
    steps_for_each = accelerator.step_scheduler_with_optimizer and not accelerator.split_batches
    if given.in_loader and given.was_counted and steps_for_each:
        _COUNTED_EARLY[prepared.batch_reader] = ref(accelerator)


def check_schedulers(reader: Reader, replicas: int) -> None:
    """As a pass begins."""
    accelerator = _COUNTED_EARLY.get(reader.batch_reader, lambda: None)()
    if replicas > 1 and getattr(accelerator, "_schedulers", None):  # it has no public list
        del _COUNTED_EARLY[reader.batch_reader]
        warn(
            "len(loader) was read before prepare, but unlike torch's it already counted one "
            "process's batches. A prepared scheduler steps once for each process, so if it was "
            f"sized from that length, it ends {replicas} times too soon: size it from len(loader) "
            "* accelerator.num_processes, read after prepare"
        )
