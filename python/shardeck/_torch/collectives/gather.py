"""Exact evaluation: every rank's results, once each and in order."""

from typing import Any, NamedTuple

import numpy as np
import torch

from shardeck._base import checks
from shardeck._base.checks import Indices
from shardeck._plans.base import Pass, Rows
from shardeck._run.host import reader_of
from shardeck._run.progress import last_whole
from shardeck._torch.collectives import columns
from shardeck._torch.collectives.columns import Column, Header
from shardeck._torch.collectives.reports import Report, agreed_reports, report_on, source_of
from shardeck._torch.topology import topology_of


class _Offer(NamedTuple):
    """One process's real rows, as far as the others need to know them."""

    rows: Rows
    headers: dict[str, Header]
    nesting: Any


def gather(values: Any, source: Any, *, with_indices: bool = False, pad_value: float = 0) -> Any:
    """Joins every rank's results for one pass: a row a sample, in dataset order, on every rank.

    Padding and model-parallel peers' copies are left out, and tensors stay on their device. It is
    a collective over the sampler's `group`, or else over all processes.

    Args:
        values: This rank's results for the latest whole pass, with or without its padding:
            a tensor, an array, a list of objects, or dicts and tuples of those.
        source: The sampler, batch sampler or loader that made the pass.
        with_indices: Return `(indices, rows)` in the order of the pass instead. A pass that is not
            the whole dataset once needs this: a dropped tail, a resume, a mixture or weights.
        pad_value: What fills rows that are shorter, in a trailing dimension, than another rank's.
    """
    hosted = source_of(source)
    feed = reader_of(hosted).feed
    recent = feed.recent or (feed.root or feed).recent
    progress, own = last_whole(recent), dict[str, Column]()

    def report() -> Report:
        if progress is None:
            done = "read to its end" if recent else "iterated"
            raise ValueError(f"source has not been {done} on this process")
        plan, rows = progress.plan, progress.plan.rows()
        own.update(_real_rows(values, rows))
        headers = {name: columns.header_of(column) for name, column in own.items()}
        return report_on(
            plan,
            _Offer(rows, headers, _plain(values)),
            epoch=plan.start.epoch,
            position=plan.start.position,
            with_indices=checks.flag("with_indices", with_indices),
            pad_value=float(pad_value),
        )

    groups = topology_of(hosted).process_groups()
    reports = agreed_reports("gather", report, groups)
    assert progress is not None
    offers = _one_offer_a_shard(reports)
    model = next((offer for offer in offers if offer), reports[0].payload)
    _check_alike(reports, model)

    wanted = [offer.rows for offer in offers if offer] or [model.rows]
    indices = np.concatenate([rows.indices for rows in wanted])
    if with_indices:
        sequence = np.argsort(np.concatenate([rows.positions for rows in wanted]), kind="stable")
    else:
        sequence = np.argsort(indices)
        _check_whole_dataset(progress.plan, indices[sequence])
    joined = {
        name: columns.concatenate(
            own.get(name),
            [offer.headers[name] if offer else None for offer in offers],
            header,
            torch.from_numpy(sequence),
            groups,
            pad_value,
        )
        for name, header in model.headers.items()
    }
    result = columns.rebuild(values if own.keys() == joined.keys() else model.nesting, joined)
    return (torch.from_numpy(indices[sequence]), result) if with_indices else result


def _real_rows(values: Any, rows: Rows) -> dict[str, Column]:
    real, found = len(rows.indices), dict(columns.find_columns(values))
    if real and not found:
        raise ValueError(f"values holds nothing, but this rank's pass had {real} samples")
    for name, column in found.items():
        if len(column) not in (real, rows.with_padding):
            padded = f", or {rows.with_padding} with padding" if rows.with_padding > real else ""
            raise ValueError(
                f"{name} has {len(column)} rows, but this rank's pass had {real} samples{padded}"
            )
    return {name: column[:real] for name, column in found.items()}


def _plain(values: Any) -> Any:
    """The nesting alone, in types that any process can unpickle."""
    if hasattr(values, "items"):
        return {key: _plain(item) for key, item in values.items()}
    return tuple(map(_plain, values)) if isinstance(values, tuple) else None


def _one_offer_a_shard(reports: list[Report]) -> list[_Offer | None]:
    """For each process its offer, or None if it has no real rows or a peer has the same."""
    first_holders = {report.shard: report for report in reversed(reports)}
    return [
        report.payload
        if first_holders[report.shard] is report and len(report.payload.rows.indices)
        else None
        for report in reports
    ]


def _check_alike(reports: list[Report], model: _Offer) -> None:
    """Ranks with no real rows may pass anything empty, since they never saw a result's shape."""
    expected = {name: header.describe() for name, header in model.headers.items()}
    for report in (report for report in reports if len(report.payload.rows.indices)):
        found = {name: header.describe() for name, header in report.payload.headers.items()}
        for name in (name for name in expected | found if found.get(name) != expected.get(name)):
            raise ValueError(
                f"gather: {name} is {found.get(name, 'missing')} on rank {report.process}, "
                f"but {expected.get(name, 'missing')} on another"
            )


def _check_whole_dataset(plan: Pass, ascending: Indices) -> None:
    if not plan.samples.covers_dataset:
        reason = "its sampler draws by weight"
    elif plan.start.position:
        reason = f"it resumed at position {plan.start.position}"
    elif (repeats := ascending[1:][np.diff(ascending) == 0]).size:
        reason = f"ranks with different lengths both packed sample {repeats[0]}"
    elif len(ascending) != plan.samples.size:
        reason = f"it dropped {plan.samples.size - len(ascending)} samples"
    else:
        return
    raise ValueError(
        f"gather: the pass was not the whole dataset once, as {reason}: pass with_indices=True"
    )
