"""What a process learns of the others through the process group's store.

A rank may iterate alone, so nothing here waits for another. Ranks know the same loader by the lines
of code that built it and that read it. `verify` compares more, at the price of a collective.
"""

import hashlib
import json
import os
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch.distributed as dist

from shardeck._implicit import Hosted, dealer_of, is_saving, layout_of
from shardeck._run import Pass, Run, Site
from shardeck._torch.collectives.reports import data_fields, own_process, report_on
from shardeck._torch.topology import default_group, topology_of

#: For each line that has read a run: its key in the store, and the passes that it has begun.
_LINES: "WeakKeyDictionary[Run, dict[Site, tuple[str, int]]]" = WeakKeyDictionary()
#: For each size of dataset: the lines from which this process, which has peers, has read one.
_READING: dict[int, set[Site]] = {}
#: A forked worker shares its parent's connection, and must leave it alone.
_INHERITED: "WeakSet[Any]" = WeakSet()


def _note_fork() -> None:
    if default_group() is not None:
        _INHERITED.add(dist.group.WORLD)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def _store() -> Any:
    """None if this process is alone."""
    world = default_group()
    if world is None or world[0] == 1 or dist.group.WORLD in _INHERITED:
        return None
    return dist.distributed_c10d._get_default_store()  # noqa: SLF001 (it has no public way in)


def _key(*parts: object) -> str:
    # torchrun's store outlives a restart, and what the earlier processes wrote in it.
    launch = os.environ.get("TORCHELASTIC_RESTART_COUNT"), dist.get_world_size()
    return f"shardeck/{hashlib.sha256(repr((launch, parts)).encode()).hexdigest()[:32]}"


def check_pass(hosted: Hosted, pass_: Pass) -> None:
    """Raises if a rank that shares this data has begun the same loop in another order or place."""
    if (store := _store()) is None:
        return
    run, topology, plan = dealer_of(hosted).run, topology_of(hosted), pass_.plan
    lines, replicas = _LINES.setdefault(run, {}), plan.layout.replicas
    if not lines:
        topology.check_has_no_peers(replicas)
    key, passes = lines.get(pass_.site, ("", 0))
    # Ranks that have parted stay apart, so it is enough to compare passes 1, 2, 4, 8 and so on.
    is_due = not passes or ((passes + 1).bit_count() == 1 and plan.order.shuffled)
    first = own = ""
    with suppress(RuntimeError):  # A fake process group has no store, and rank 0 may have left.
        if not passes and topology.has_peers(replicas):
            _note_reading(store, run, pass_.site)
        if is_due and (sharers := topology.sharers(replicas)) is not None:
            if not key:  # Several loaders may go through the same lines in turn.
                key = _key(sharers, topology.built_at, pass_.site)
                key = f"{key}/{store.add(f'{key}/rank{own_process()}', 1)}"
                lines[pass_.site] = key, 0
            own = json.dumps([own_process(), _fields(run, pass_)])
            first = store.compare_set(f"{key}/{passes}", "", own).decode()
    if first:
        _check_equal(*json.loads(first), *json.loads(own))
    lines[pass_.site] = key, passes + 1


def _fields(run: Run, pass_: Pass) -> dict[str, str]:
    plan = pass_.plan
    place = {"the epoch": plan.start.epoch * plan.order.shuffled, "the position": plan.start.offset}
    return report_on(plan, None, **place, **data_fields(run)).fields


def _check_equal(other: int, theirs: dict[str, str], process: int, ours: dict[str, str]) -> None:
    for field in (field for field in ours if theirs.get(field) != ours[field]):
        cure = "build the sampler and the loader alike on every rank, with one seed= for all"
        if field in ("the epoch", "the position"):
            cure = "read, load, seek and call set_epoch alike on every rank"
        elif "Subset" in field:
            cure = "split alike on every rank, as with one generator for random_split"
        raise ValueError(
            f"ranks disagree on {field}: {theirs.get(field)} on rank {other}; {ours[field]} on "
            f"rank {process}. Their shares would overlap: {cure}. A loader that a rank reads by "
            "itself takes num_replicas=1, and one that only some ranks share takes their group"
        )


def _note_reading(store: Any, run: Run, site: Site) -> None:
    sites = _READING.setdefault(size := run.order.dataset_size, set())
    if site not in sites:
        sites.add(site)
        store.set(_key("reading", size, len(sites)), "")


def saves_nothing(hosted: Hosted) -> bool:
    """Whether a distributed checkpoint must get the position from a peer that reads.

    An idle process may have looked at a batch. Then the reader has read from one line more.
    """
    dealer = dealer_of(hosted)
    if dealer.cursor.was_read or not is_saving() or (store := _store()) is None:
        return False
    size = dealer.run.order.dataset_size
    key = _key("reading", size, len(_READING.get(size, ())) + 1)
    return dealer.run.topology.has_peers(layout_of(hosted).replicas) and bool(store.check([key]))
