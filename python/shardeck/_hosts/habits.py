"""Warnings of habits from torch's loader, in scripts that cannot be told from right ones."""

from typing import Any
from weakref import WeakKeyDictionary, ref

from shardeck._base.checks import warn
from shardeck._run.feed import Feed
from shardeck._run.reader import Reader

_COUNTED_EARLY: "WeakKeyDictionary[Feed, ref[Any]]" = WeakKeyDictionary()


def check_seed(reader: Reader, setting: str, seed: object) -> None:
    """A host's seed would choose the order of torch's loader."""
    order = reader.stream.order
    if order.shuffled and not (order.is_seeded or order.seed) and str(seed) not in ("None", "0"):
        warn(
            f"{setting} does not change the order of the data, which stays that of seed 0: pass "
            f"seed={seed} to the loader, or to its sampler if it has one. seed=0 keeps this order"
        )


def note_preparation(given: Reader, feed: Feed, accelerator: Any) -> None:
    """A loader is being prepared, to read `feed`. A scheduler may be prepared only later."""
    check_seed(given, "data_seed", getattr(accelerator.dataloader_config, "data_seed", None))
    steps_for_each = accelerator.step_scheduler_with_optimizer and not accelerator.split_batches
    if given.is_loaders and given.was_counted and steps_for_each:
        _COUNTED_EARLY[feed] = ref(accelerator)


def check_schedulers(feed: Feed, replicas: int) -> None:
    """As a pass begins."""
    accelerator = _COUNTED_EARLY.get(feed, lambda: None)()
    if replicas > 1 and getattr(accelerator, "_schedulers", None):  # it has no public list
        del _COUNTED_EARLY[feed]
        warn(
            "len(loader) was read before prepare, but unlike torch's it already counted one "
            "process's batches. A prepared scheduler steps once for each process, so if it was "
            f"sized from that length, it ends {replicas} times too soon: size it from len(loader) "
            "* accelerator.num_processes, read after prepare"
        )
