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

from shardeck._base.call_site import Site
from shardeck._hosts.distributed_checkpoint import is_saving
from shardeck._run.host import Hosted, layout_of, reader_of
from shardeck._run.passes import Pass
from shardeck._run.stream import Stream
from shardeck._torch.collectives.reports import own_process, report_on
from shardeck._torch.topology import default_group, topology_of

#: For each line that has read a stream: its key in the store, or None once it has been compared.
_KEYS: "WeakKeyDictionary[Stream, dict[Site, str | None]]" = WeakKeyDictionary()
#: The keys by which this process has told its model-parallel peers that it reads.
_READING: set[str] = set()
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


def check_first_pass(hosted: Hosted, pass_: Pass) -> None:
    """Raises if a rank that shares this data has begun the same loop in another order or place."""
    if (store := _store()) is None:
        return
    stream, topology, plan = reader_of(hosted).stream, topology_of(hosted), pass_.plan
    keys, replicas = _KEYS.setdefault(stream, {}), plan.layout.replicas
    if not keys:
        topology.check_has_no_peers(replicas)
    if keys.get(pass_.site, "") is None:
        return
    first = own = ""
    with suppress(RuntimeError):  # A fake process group has no store, and rank 0 may have left.
        if topology.has_peers(replicas) and (reading := _reading_key(stream)) not in _READING:
            _READING.add(reading)
            store.set(reading, "")
        if (sharers := topology.sharers(replicas)) is not None:
            if pass_.site not in keys:  # Several loaders may go through the same lines in turn.
                lines = _key(sharers, topology.built_at, pass_.site)
                keys[pass_.site] = f"{lines}/{store.add(f'{lines}/rank{own_process()}', 1)}"
            own = json.dumps([own_process(), _fields(stream, pass_)])
            first = store.compare_set(keys[pass_.site], "", own).decode()
    if first:
        _check_equal(*json.loads(first), *json.loads(own))
    keys[pass_.site] = None


def _fields(stream: Stream, pass_: Pass) -> dict[str, str]:
    plan = pass_.plan
    place = {"the epoch": plan.start.epoch * plan.order.shuffled, "the position": plan.start.offset}
    return report_on(plan, None, **place, **{"the data": stream.fingerprints.own}).fields


def _check_equal(other: int, theirs: dict[str, str], process: int, ours: dict[str, str]) -> None:
    for field in (field for field in ours if theirs.get(field) != ours[field]):
        cure = "build the sampler and the loader alike on every rank, with one seed= for all"
        if field in ("the epoch", "the position"):
            cure = "call load_state_dict, set_epoch and seek alike on every rank"
        raise ValueError(
            f"ranks disagree on {field}: {theirs.get(field)} on rank {other}; {ours[field]} on "
            f"rank {process}. Their shares would overlap: {cure}. A loader that a rank reads by "
            "itself takes num_replicas=1, and one that only some ranks share takes their group"
        )


def _reading_key(stream: Stream) -> str:
    return _key("reading", stream.order.dataset_size)


def saves_nothing(hosted: Hosted) -> bool:
    """Whether a distributed checkpoint must get the position from a peer that reads."""
    reader = reader_of(hosted)
    if reader.recent or not is_saving() or (store := _store()) is None:
        return False
    key = _reading_key(reader.stream)
    has_peers = reader.stream.topology.has_peers(layout_of(hosted).replicas)
    return has_peers and key not in _READING and bool(store.check([key]))
