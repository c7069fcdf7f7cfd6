"""A mixture's sources by name."""

from shardeck._base import checks
from shardeck._base.checks import show
from shardeck._inspector.run import Answer
from shardeck._orders.base import Order


def ranges_of(order: Order) -> dict[str, range]:
    """Each source's indices, those of sources that a remix has dropped included."""
    sizes = {use.source: use.size for use in order.usage_before(1)}
    if not sizes and order.sources is not None:
        own, names = order.sources
        sizes = dict(zip(names or map(str, range(len(own))), own, strict=True))
    ranges, start = {}, 0
    for name, size in sizes.items():
        ranges[name], start = range(start, start + size), start + size
    return ranges


def index_of(order: Order, source: str | None, row: int) -> int:
    if source is None:
        return checks.subscript("index", row, order.dataset_size, from_end=False)
    ranges = ranges_of(order)
    if source not in ranges:
        known = f"its sources are {show(list(ranges))}" if ranges else "it is not a mixture"
        raise ValueError(f"this run has no source {source!r}: {known}")
    rows = ranges[source]
    return rows[checks.subscript(f"source {source!r}'s row", row, len(rows), from_end=False)]


def source_facts(order: Order, index: int) -> Answer:
    found = order.source_of(index)
    return {} if found is None else {"source": found[0], "source_index": found[1]}
