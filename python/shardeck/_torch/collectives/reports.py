"""What each rank says about its data, and the checks that all of them then run alike."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from torch.utils.data import Subset

from shardeck._base import show, to_json
from shardeck._plans import Plan
from shardeck._run import Run
from shardeck._torch.collectives.exchange import all_objects, name_ranks
from shardeck._torch.topology import default_group


class Report(NamedTuple):
    #: What must be equal on all ranks, as text.
    fields: dict[str, str]
    replicas: int
    shard: int
    payload: Any = None
    process: int = 0


class _Fault(NamedTuple):
    """What a process sends if it cannot make its report."""

    process: int
    message: str


def report_on(plan: Plan, payload: Any = None, **fields: object) -> Report:
    layout, order = plan.layout, plan.order.describe() | plan.batching.describe()
    shown = {f"the order's {name}": _fingerprint(value) for name, value in order.items()}
    fields |= {
        "num_replicas": layout.replicas,
        "batch_size": layout.batch_size,
        "the last step's handling (drop_last, pad or full_batches)": layout.tail,
        **plan.batching.agreed_on(thorough=False),
    }
    shown |= {
        name: _fingerprint(value) if isinstance(value, dict) else show(value)
        for name, value in fields.items()
    }
    return Report(shown, layout.replicas, layout.rank, payload)


def data_fields(run: Run) -> dict[str, object]:
    """`random_split` under a seed for each rank gives equally long Subsets of other samples."""
    dataset = run.datasets.whole.dataset
    first = islice(dataset.indices, 8) if isinstance(dataset, Subset) else ()
    rows = " ".join(map(format, first))
    return {"the data": run.data.shared, "the Subset's first indices": rows}


def _fingerprint(value: object) -> str:
    """Short text that differs whenever the value does."""
    text = to_json(value)
    return (
        text
        if len(text) <= 60
        else f"{text[:40]}... (#{hashlib.sha256(text.encode()).hexdigest()[:16]})"
    )


def own_process() -> int:
    return (default_group() or (1, 0))[1]


def agreed_reports(name: str, make: Callable[[], Report], groups: Sequence[Any]) -> list[Report]:
    """Every process's report. All raise if one fails, they disagree, or a shard has no reader."""
    process = own_process()
    try:
        own = make()._replace(process=process)
    except Exception as error:
        # Not kept in a variable: its traceback would make a cycle that holds the groups.
        outcomes = all_objects(_Fault(process, str(error)), groups)
        if len(outcomes) == 1:
            raise
        raise _first_fault(name, outcomes) from error
    reports = all_objects(own, groups)
    if not all(isinstance(report, Report) for report in reports):
        raise _first_fault(name, reports)
    for field in reports[0].fields:
        holders = defaultdict(list)
        for report in reports:
            holders[report.fields.get(field)].append(report.process)
        if len(holders) > 1:
            sides = [f"{value} on {name_ranks(ranks)}" for value, ranks in holders.items()]
            raise ValueError(f"{name}: ranks disagree on {field}: {'; '.join(sides[:8])}")
    _check_every_shard_is_read(name, reports)
    return reports


def _first_fault(name: str, outcomes: Sequence[object]) -> ValueError:
    fault = next(outcome for outcome in outcomes if isinstance(outcome, _Fault))
    return ValueError(f"{name} failed on rank {fault.process}: {fault.message}")


def _check_every_shard_is_read(name: str, reports: list[Report]) -> None:
    read, replicas = {report.shard for report in reports}, reports[0].replicas
    if len(read) < replicas:
        unread = next(shard for shard in range(replicas) if shard not in read)
        if default_group() is None and len(reports) == 1:
            raise ValueError(
                f"{name}: shard {unread} is unread. num_replicas is {replicas}, but there is no "
                f"process group: call {name} after init_process_group and before "
                "destroy_process_group"
            )
        raise ValueError(
            f"{name}: shard {unread} is unread. num_replicas is {replicas}, but the samplers on "
            f"{name_ranks(report.process for report in reports)} have only {name_ranks(read)}"
        )
