"""Whether the ranks read one stream: the fields that they compare, and two ways to compare them.

`verify` and `gather` exchange reports. A pass goes through the process group's store instead, since
a rank may iterate alone. There, ranks know a loader by the lines of code that built it and read it.
"""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch.distributed as dist
from torch.utils.data import Subset

from shardeck._base import show, to_json
from shardeck._implicit import Hosted, dealer_of, hosted_in, layout_of, torch_callers
from shardeck._plans import Layout, Plan
from shardeck._run import Pass, Run, Site, default_group, own_process, process_groups
from shardeck._torch.collectives.exchange import all_objects

#: For each line that has read a run: its key in the store, and the passes that it has begun.
_LINES: "WeakKeyDictionary[Run, dict[Site, tuple[str, int]]]" = WeakKeyDictionary()
#: For each size of dataset: the lines from which this process, which has peers, has read one.
_READING: dict[int, set[Site]] = {}
#: A forked worker shares its parent's connection, and must leave it alone.
_INHERITED: "WeakSet[Any]" = WeakSet()


class Report(NamedTuple):
    process: int
    layout: Layout
    #: What must be equal on all ranks, as text.
    fields: dict[str, str]
    payload: Any = None


def verify(source: Any, *, group: Any = None) -> None:
    """Raises `ValueError` on every rank unless all agree on the order, epoch and position.

    It also raises if some shard has no reader. It is a collective: every process must call it,
    model-parallel peers included, since they must agree too.

    Args:
        source: A sampler, batch sampler or loader.
        group: A ProcessGroup or DeviceMesh to check instead, where not every process loads data.
    """
    with failing_together("verify", groups := process_groups(group)):
        dealer = dealer_of(hosted := hosted_in(source))
        plan, state = dealer.upcoming(layout_of(hosted)), dealer.state_at(dealer.position())
        fields = {"epoch": state["epoch"], "position": state["position"]}
        fields |= {"the next pass's epoch": plan.start.epoch, "its start": plan.start.offset}
        fields |= _data_fields(dealer.run) | plan.batching.agreed_on(thorough=True)
        own = Report(own_process(), plan.layout, fields_of(plan, fields))
    agreed_reports("verify", own, groups)


def fields_of(plan: Plan, more: Mapping[str, object]) -> dict[str, str]:
    layout, order = plan.layout, plan.order.describe() | plan.batching.describe()
    fields = {
        **more,
        "num_replicas": layout.replicas,
        "batch_size": layout.batch_size,
        "the last step's handling (drop_last, pad or full_batches)": layout.tail,
        **plan.batching.agreed_on(thorough=False),
    }
    shown = {f"the order's {name}": _fingerprint(value) for name, value in order.items()}
    for name, value in fields.items():
        shown[name] = _fingerprint(value) if isinstance(value, dict) else show(value)
    return shown


def _data_fields(run: Run) -> dict[str, object]:
    """`random_split` under a seed for each rank gives equally long Subsets of other samples."""
    dataset = run.datasets.whole.dataset
    first = islice(dataset.indices, 8) if isinstance(dataset, Subset) else ()
    rows = " ".join(map(format, first))
    return {"the data": run.data.shared, "the Subset's first indices": rows}


def _fingerprint(value: object) -> str:
    """Short text that differs whenever the value does."""
    if len(text := to_json(value)) <= 60:
        return text
    return f"{text[:40]}... (#{hashlib.sha256(text.encode()).hexdigest()[:16]})"


@contextmanager
def failing_together(name: str, groups: Sequence[Any]) -> Iterator[None]:
    """Sends an error in place of this rank's report. To raise at once would strand the others."""
    try:
        yield
    except Exception as error:
        outcomes = all_objects(f"{name} failed on rank {own_process()}: {error}", groups)
        if len(outcomes) == 1:
            raise
        # Not kept in a variable: its traceback would make a cycle that holds the groups.
        raise ValueError(next(each for each in outcomes if isinstance(each, str))) from error


def agreed_reports(name: str, own: Report, groups: Sequence[Any]) -> list[Report]:
    """Every process's report. All raise if one fails, they disagree, or a shard has no reader."""
    reports: list[Report] = all_objects(own, groups)
    for fault in (report for report in reports if not isinstance(report, Report)):
        raise ValueError(fault)
    for field in reports[0].fields:
        holders = defaultdict(list)
        for report in reports:
            holders[report.fields.get(field)].append(report.process)
        if len(holders) > 1:
            sides = [f"{value} on {_name_ranks(ranks)}" for value, ranks in holders.items()]
            raise ValueError(f"{name}: ranks disagree on {field}: {'; '.join(sides[:8])}")
    read, replicas = {report.layout.rank for report in reports}, own.layout.replicas
    for shard in (shard for shard in range(replicas) if shard not in read):
        unread = f"{name}: shard {shard} is unread. num_replicas is {replicas}"
        if default_group() is None and len(reports) == 1:
            raise ValueError(
                f"{unread}, but there is no process group: call {name} after init_process_group "
                "and before destroy_process_group"
            )
        processes = _name_ranks(report.process for report in reports)
        raise ValueError(f"{unread}, but the samplers on {processes} have only {_name_ranks(read)}")
    return reports


def _name_ranks(ranks: Iterable[int]) -> str:
    first, *rest = sorted(ranks)
    more = f" and {len(rest) - 7} more" if len(rest) > 7 else ""
    return f"rank{'s' if rest else ''} {', '.join(map(str, [first, *rest[:7]]))}{more}"


def _note_fork() -> None:
    if default_group() is not None:
        _INHERITED.add(dist.group.WORLD)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def _store() -> Any:
    """None if this process is alone."""
    world = default_group()
    if world is None or world.replicas == 1 or dist.group.WORLD in _INHERITED:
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
    topology, plan = (run := dealer_of(hosted).run).topology, pass_.plan
    lines, replicas = _LINES.setdefault(run, {}), plan.layout.replicas
    if not lines:
        topology.check_has_no_peers(replicas)
    key, passes = lines.get(pass_.site, ("", 0))
    # Ranks that have parted stay apart, so it is enough to compare passes 1, 2, 4, 8 and so on.
    is_due = not passes or ((passes + 1).bit_count() == 1 and plan.order.shuffled)
    first, ours = "", {}
    with suppress(RuntimeError):  # A fake process group has no store, and rank 0 may have left.
        if not passes and topology.has_peers(replicas):
            sites = _READING.setdefault(size := run.order.dataset_size, set())
            if pass_.site not in sites:
                sites.add(pass_.site)
                store.set(_key("reading", size, len(sites)), "")
        if is_due and (sharers := topology.sharers(replicas)) is not None:
            if not key:  # Several loaders may go through the same lines in turn.
                key = _key(sharers, topology.built_at, pass_.site)
                key = f"{key}/{store.add(f'{key}/rank{own_process()}', 1)}"
                lines[pass_.site] = key, 0
            epoch = plan.start.epoch * plan.order.shuffled
            place = {"the epoch": epoch, "the position": plan.start.offset}
            ours = fields_of(plan, place | _data_fields(run))
            first = store.compare_set(f"{key}/{passes}", "", json.dumps([own_process(), ours]))
    if first:
        _check_equal(ours, *json.loads(first))
    lines[pass_.site] = key, passes + 1


def _check_equal(ours: dict[str, str], other: int, theirs: dict[str, str]) -> None:
    for field in (field for field in ours if theirs.get(field) != ours[field]):
        cure = "build the sampler and the loader alike on every rank, with one seed= for all"
        if field in ("the epoch", "the position"):
            cure = "read, load, seek and call set_epoch alike on every rank"
        elif field == "balance":
            cure = "give every rank the same balance, with the very same costs"
        elif "Subset" in field:
            cure = "split alike on every rank, as with one generator for random_split"
        raise ValueError(
            f"ranks disagree on {field}: {theirs.get(field)} on rank {other}; {ours[field]} on "
            f"rank {own_process()}. Their shares would overlap: {cure}. A loader that a rank reads "
            "by itself takes num_replicas=1, and one that only some ranks share takes their group"
        )


def saves_nothing(hosted: Hosted) -> bool:
    """Whether a distributed checkpoint must get the position from a peer that reads.

    An idle process may have looked at a batch. Then the reader has read from one line more.
    """
    dealer = dealer_of(hosted)
    if dealer.cursor.was_read or not torch_callers.is_saving() or (store := _store()) is None:
        return False
    size = dealer.run.order.dataset_size
    key = _key("reading", size, len(_READING.get(size, ())) + 1)
    return dealer.run.topology.has_peers(layout_of(hosted).replicas) and bool(store.check([key]))
