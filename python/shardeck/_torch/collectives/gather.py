"""Exact evaluation: every rank's results, once each and in order."""

from typing import Any, NamedTuple

import numpy as np
import torch

from shardeck._base import Indices, checks
from shardeck._implicit import dealer_of, hosted_in
from shardeck._plans import Plan
from shardeck._run import last_whole
from shardeck._torch.collectives import columns
from shardeck._torch.collectives.assembly import Party, assemble, joined
from shardeck._torch.collectives.columns import Column, Header
from shardeck._torch.collectives.reports import Report, agreed_reports, own_process, report_on
from shardeck._torch.collectives.share import NAME_THE_ROWS, Share
from shardeck._torch.topology import topology_of

# Two equal rows mean something only if so many others are all different.
_FEWEST_WITNESSES, _MOST_WITNESSES = 8, 256


class _Offer(NamedTuple):
    """One process's `Share`, as far as the others need to know it."""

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
    dealer = dealer_of(hosted := hosted_in(source))
    recent = dealer.recent or dealer.sampler_dealer.recent
    pass_, shares = last_whole(recent), list[Share]()

    def report() -> Report:
        if pass_ is None:
            done = "read to its end" if recent else "iterated"
            raise ValueError(f"source has not been {done} on this process")
        shares.append(share := Share(pass_, values, indices))
        headers = {name: columns.header_of(column) for name, column in share.columns.items()}
        return report_on(
            pass_.plan,
            _Offer(share.count, share.real, share.doubt, headers, _plain(values)),
            epoch=pass_.plan.start.epoch,
            position=pass_.plan.start.offset,
            with_indices=checks.flag("with_indices", with_indices),
            pad_value=float(pad_value),
        )

    groups = topology_of(hosted).process_groups()
    reports = agreed_reports("gather", report, groups)
    assert pass_ is not None
    (share,), plan, offers = shares, pass_.plan, _one_offer_a_shard(reports)
    senders = {at: offer for at, offer in offers.items() if offer.count} or {0: offers[0]}
    model = next(iter(senders.values()))
    _check_alike(reports, model)
    counts = [offers[at].count if at in offers else 0 for at in range(len(reports))]
    party = Party(groups, counts, [report.process for report in reports].index(own_process()))
    if not with_indices:
        _check_whole_dataset(plan, sum(offer.real for offer in offers.values()))

    # Where every sample is there, its index is its place, and nothing need be sorted.
    places, found = share.runs("indices"), None
    if with_indices or sum(counts) < plan.order.size:
        own, found = _sorted_places(party, share, "keys" if with_indices else "indices")
        places = iter([own])
    headers = {
        name: {at: offer.headers[name] for at, offer in senders.items()} for name in model.headers
    }
    whole = assemble(party, share.columns, headers, places, pad_value)
    if whole is None:
        raise _not_whole("ranks with different lengths packed the same samples")
    for at, offer in senders.items():
        if offer.doubt is not None and _is_repeat(whole, sum(counts), offer.doubt, found):
            raise ValueError(
                f"gather: rank {reports[at].process} passed no padding, yet its last row equals "
                f"that of sample {offer.doubt[1]}, which its padding repeats. {NAME_THE_ROWS}"
            )
    is_own = share.columns.keys() == whole.keys()
    result = columns.rebuild(values if is_own else model.nesting, whole)
    return (torch.from_numpy(found), result) if with_indices else result


def _plain(values: Any) -> Any:
    """The nesting alone, in types that any process can unpickle."""
    if hasattr(values, "items"):
        return {key: _plain(item) for key, item in values.items()}
    return tuple(map(_plain, values)) if isinstance(values, tuple) else None


def _one_offer_a_shard(reports: list[Report]) -> dict[int, _Offer]:
    """By their place among the reports, and without those of model-parallel peers."""
    first_holders = {report.shard: at for at, report in reversed(list(enumerate(reports)))}
    return {at: reports[at].payload for at in sorted(first_holders.values())}


def _check_alike(reports: list[Report], model: _Offer) -> None:
    """Ranks with no real rows may pass anything empty, since they never saw a result's shape."""
    expected = {name: header.describe() for name, header in model.headers.items()}
    for report in (report for report in reports if report.payload.count):
        found = {name: header.describe() for name, header in report.payload.headers.items()}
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


def _sorted_places(party: Party, share: Share, field: str) -> tuple[Indices, Indices]:
    """This rank's places among all rows sorted by `field`, and the sample at every place."""
    sequence = np.argsort(joined(party, share.runs(field)), kind="stable")
    found = joined(party, share.runs("indices"))[sequence]
    places = np.empty_like(sequence)
    places[sequence] = np.arange(len(sequence))
    first = sum(party.counts[: party.own])
    return places[first : first + party.counts[party.own]], found


def _is_repeat(
    whole: dict[str, Column], size: int, samples: tuple[int, int], found: Indices | None
) -> bool:
    """Whether two samples have equal rows, where other samples do not."""

    def row(place: int) -> tuple[bytes, ...]:
        return tuple(columns.row_as_bytes(column, place) for column in whole.values())

    if found is not None and (samples[1] not in found or len(np.unique(found)) < size):
        return False  # samples that are drawn twice have equal rows anyway
    last, repeated = (s if found is None else int(np.argmax(found == s)) for s in samples)
    if size < _FEWEST_WITNESSES or last == repeated or row(last) != row(repeated):
        return False
    witnesses = {*range(min(size, _MOST_WITNESSES)), repeated} - {last}
    return len({hash(row(place)) for place in witnesses}) == len(witnesses)
