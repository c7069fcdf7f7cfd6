"""Exact evaluation: every rank's results, once each and in order."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from shardeck._base import Indices, checks
from shardeck._implicit import dealer_of, hosted_in
from shardeck._plans import Plan
from shardeck._run import Pass, last_whole, own_process
from shardeck._torch.collectives import agreement, columns
from shardeck._torch.collectives.columns import Column, Header
from shardeck._torch.collectives.exchange import Party, assemble, joined

_NAME_THE_ROWS = "If samples were dropped or reordered, pass each row's sample as indices="
# Two equal rows mean something only if so many others are all different.
_FEWEST_WITNESSES, _MOST_WITNESSES = 8, 256
_NONE = np.empty(0, np.int64)
_PIECE = 2**16


class _Offer(NamedTuple):
    """One process's `_Share`, as far as the others need to know it."""

    count: int  # type: ignore[assignment]
    real: int
    doubt: tuple[int, int] | None
    headers: dict[str, Header]
    nesting: Any


def gather(
    values: Any,
    source: Any,
    *,
    with_indices: bool = False,
    pad_value: float = 0,
    indices: Any = None,
) -> Any:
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
        indices: The dataset index of each row of `values`, where samples were dropped or
            reordered on the way. A sample that no row names is left out of the result.
    """
    dealer = dealer_of(hosted_in(source))
    recent = dealer.recent or dealer.sampler_dealer.recent
    with agreement.failing_together("gather", groups := dealer.run.topology.process_groups()):
        if (pass_ := last_whole(recent)) is None:
            done = "read to its end" if recent else "iterated"
            raise ValueError(f"source has not been {done} on this process")
        if pass_.may_replace:
            raise ValueError(
                'gather: under on_error="replace", a stand-in\'s row would pass for that of the '
                "item that failed: leave on_error out, and select the items that fn works on"
            )
        plan, share = pass_.plan, _Share(pass_, values, indices)
        described = {name: columns.header_of(column) for name, column in share.columns.items()}
        offer = _Offer(share.count, share.real, share.doubt, described, columns.rebuild(values, {}))
        fields: dict[str, object] = {"epoch": plan.start.epoch, "position": plan.start.offset}
        fields["with_indices"] = checks.flag("with_indices", with_indices)
        fields["pad_value"] = float(pad_value)
        own = agreement.Report(own_process(), plan.layout, agreement.fields_of(plan, fields), offer)
    reports = agreement.agreed_reports("gather", own, groups)

    # One process speaks for each shard, and its model-parallel peers send nothing.
    speakers = {report.layout.rank: at for at, report in reversed(list(enumerate(reports)))}
    offers: dict[int, _Offer] = {at: reports[at].payload for at in sorted(speakers.values())}
    senders = {at: offer for at, offer in offers.items() if offer.count} or {0: offers[0]}
    model = next(iter(senders.values()))
    _check_alike(reports, model)
    counts = [offers[at].count if at in offers else 0 for at in range(len(reports))]
    party = Party(groups, counts, [report.process for report in reports].index(own.process))
    if not with_indices:
        _check_whole_dataset(plan, sum(offer.real for offer in offers.values()))

    # Where every sample is there, its index is its place, and nothing need be sorted.
    places, found = share.runs("indices"), None
    if with_indices or sum(counts) < plan.order.size:
        places, found = _sorted_places(party, share, "keys" if with_indices else "indices")
    headers = {name: {at: senders[at].headers[name] for at in senders} for name in model.headers}
    if (whole := assemble(party, share.columns, headers, places, pad_value)) is None:
        raise _not_whole("ranks with different lengths packed the same samples")
    for at, offer in senders.items():
        if offer.doubt is not None and _is_repeat(whole, sum(counts), offer.doubt, found):
            raise ValueError(
                f"gather: rank {reports[at].process} passed no padding, yet its last row equals "
                f"that of sample {offer.doubt[1]}, which its padding repeats. {_NAME_THE_ROWS}"
            )
    is_own = share.columns.keys() == whole.keys()
    result = columns.rebuild(values if is_own else model.nesting, whole)
    return (torch.from_numpy(found), result) if with_indices else result


def _check_alike(reports: list[agreement.Report], model: _Offer) -> None:
    """Ranks with no real rows may pass anything empty, since they never saw a result's shape."""
    expected = {name: header.kind for name, header in model.headers.items()}
    for report in (report for report in reports if report.payload.count):
        found = {name: header.kind for name, header in report.payload.headers.items()}
        for name in (name for name in expected | found if found.get(name) != expected.get(name)):
            raise ValueError(
                f"gather: {name} is {found.get(name, 'missing')} on rank {report.process}, "
                f"but {expected.get(name, 'missing')} on another"
            )


def _check_whole_dataset(plan: Plan, rows: int) -> None:
    if not plan.order.covers_dataset:
        raise _not_whole("its sampler draws by weight, or repeats")
    if plan.start.offset:
        cure = "call set_epoch before the loop, or to gather only that part pass with_indices=True"
        raise _not_whole(f"it began at position {plan.start.offset}", cure)
    if rows < plan.order.size:
        raise _not_whole(f"it dropped {plan.order.size - rows} samples")
    if rows > plan.order.size:
        raise _not_whole(f"it had {rows} rows for {plan.order.size} samples")


def _not_whole(reason: str, cure: str = "pass with_indices=True") -> ValueError:
    return ValueError(f"gather: the pass was not the whole dataset once, as {reason}: {cure}")


def _sorted_places(party: Party, share: "_Share", field: str) -> tuple[Iterator[Indices], Indices]:
    """This rank's places among all rows sorted by `field`, and the sample at every place."""
    sequence = np.argsort(joined(party, share.runs(field)), kind="stable")
    found = joined(party, share.runs("indices"))[sequence]
    places = np.empty_like(sequence)
    places[sequence] = np.arange(len(sequence))
    first = sum(party.counts[: party.own])
    return iter([places[first : first + party.counts[party.own]]]), found


def _is_repeat(
    whole: dict[str, Column], size: int, samples: tuple[int, int], found: Indices | None
) -> bool:
    """Whether two samples have equal rows, where other samples do not."""

    def row(place: int) -> tuple[bytes, ...]:
        return tuple(columns.as_bytes(column[place]) for column in whole.values())

    if found is not None and (samples[1] not in found or len(np.unique(found)) < size):
        return False  # samples that are drawn twice have equal rows anyway
    last, repeated = (s if found is None else int(np.argmax(found == s)) for s in samples)
    if size < _FEWEST_WITNESSES or last == repeated or row(last) != row(repeated):
        return False
    witnesses = {*range(min(size, _MOST_WITNESSES)), repeated} - {last}
    return len({hash(row(place)) for place in witnesses}) == len(witnesses)


class _Share:
    """One rank's results without their padding, and which samples of its pass they stand for."""

    #: If the padding seems left out: the samples of the last real row and of the last padding.
    doubt: tuple[int, int] | None = None
    #: Which of the pass's real rows are there, unless all must be.
    _is_present: NDArray[np.bool_] | None = None

    def __init__(self, pass_: Pass, values: Any, indices: Any) -> None:
        #: The pass's real rows, which `indices` may make more than `count`.
        self.real = self._rows = 0
        self._pass, padding, padding_at = pass_, [_NONE], [_NONE]
        for run in pass_.plan.row_runs():
            self.real += len(run.indices)
            self._rows += len(run.indices) + len(run.padding)
            if len(run.indices):
                self._last_real = int(run.indices[-1])
            if len(run.padding):
                padding.append(run.padding.copy())  # A view would keep the whole run.
                padding_at.append(np.arange(self._rows - len(run.padding), self._rows))
        self._padding, self._padding_at = np.concatenate(padding), np.concatenate(padding_at)
        found = dict(columns.find_columns(values))
        if indices is None:
            self.count = self.real
            self.columns = {name: self._by_count(name, column) for name, column in found.items()}
        else:
            rows = self._match(indices, found)
            self._is_present = rows >= 0
            rows = rows[self._is_present].astype(np.int64)
            self.count = len(rows)
            self.columns = {name: columns.take(column, rows) for name, column in found.items()}
        if self.count and not found:
            raise ValueError(f"values holds nothing, but this rank's pass had {self.real} samples")

    def _by_count(self, name: str, column: Column) -> Column:
        pass_, real, rows = self._pass, self.real, self._rows
        if len(column) == real == rows:
            return column
        if len(column) == rows:
            if self._padding_at[0] == real:  # a view will do
                return column[:real]
            return columns.take(column, np.delete(np.arange(rows), self._padding_at))
        if len(column) != real:
            padded = f", or {rows} with padding" if rows > real else ""
            raise ValueError(
                f"{name} has {len(column)} rows, but this rank's pass had {real} samples{padded}. "
                + _NAME_THE_ROWS
            )
        # A collation may also pack a batch into one row, or put time first.
        most, size = pass_.most_collated, pass_.plan.batching.batch_size
        counts_samples = most > 1 if size is None else most == size
        if real and pass_.collated == real and counts_samples:
            raise ValueError(
                f"the loader's batches held {real} rows of the {rows} that it asked for, so a lost "
                f"row cannot be told from padding that was left out. {_NAME_THE_ROWS}"
            )
        self.doubt = (self._last_real, int(self._padding[-1])) if real else None
        return column

    def _match(self, indices: Any, found: dict[str, Column]) -> NDArray[Any]:
        """For each real row of the pass, the row of the values that names it, or -1."""
        indices = indices.cpu() if isinstance(indices, torch.Tensor) else indices
        named = checks.vector("indices", indices, integers=True).astype(np.int64, copy=False)
        for name, column in found.items():
            if len(column) != len(named):
                raise ValueError(f"{name} has {len(column)} rows, but indices has {len(named)}")
        dealt, filled = np.empty(self.real, np.int64), 0
        for run in self.runs("indices"):
            dealt[filled : filled + len(run)] = run
            filled += len(run)
        row_at, spare = _pair(dealt, named)
        for stray, count in zip(*np.unique(spare, return_counts=True), strict=True):
            if count > np.count_nonzero(self._padding == stray):
                often = " that often" if stray in dealt or stray in self._padding else ""
                raise ValueError(f"indices names sample {stray}, not in this rank's pass{often}")
        return row_at

    def runs(self, field: str) -> Iterator[Indices]:
        """A field of the pass's `Rows`, in runs, for the rows of `columns`."""
        first = 0
        for rows in self._pass.plan.row_runs():
            run = getattr(rows, field)
            yield run if self._is_present is None else run[self._is_present[first:][: len(run)]]
            first += len(run)


def _pair(dealt: Indices, named: Indices) -> tuple[NDArray[Any], Indices]:
    """Each dealt sample's row in `named`, or -1; and the samples left over. It sorts `dealt`."""
    # Narrow numbers and short pieces, since results may take only a few bytes a row.
    narrow = np.min_scalar_type(-1 - max(len(dealt), len(named)))
    slots, rows = (np.argsort(each, kind="stable").astype(narrow) for each in (dealt, named))
    dealt.sort()
    row_at, spare = np.full(len(dealt), -1, narrow), [_NONE]
    latest, its_rows = -1, 0
    for first in range(0, len(named), _PIECE):
        own = rows[first : first + _PIECE]
        samples = named[own]
        # A sample's k-th row is its k-th draw.
        earlier = np.arange(len(own)) - np.searchsorted(samples, samples)
        earlier[samples == latest] += its_rows
        latest, its_rows = samples[-1], earlier[-1] + 1
        at = np.searchsorted(dealt, samples) + earlier
        is_real = at < np.searchsorted(dealt, samples, "right")
        row_at[slots[at[is_real]]] = own[is_real]
        spare.append(samples[~is_real])
    return row_at, np.concatenate(spare)
