"""Batches that hold one group each."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from shardeck import _core
from shardeck._base import Inputs, Position, Shard, checks, not_held, show
from shardeck._orders import Order, order_from
from shardeck._plans.base import Layout, Plan
from shardeck._plans.columns import SourceNumbers, groups_column
from shardeck._plans.windowed import SplitPlan, Windowed

_Label = int | str


class GroupedBatches(Windowed):
    kind = "groups"
    noun = unit = "grouped batches"
    arrays = MappingProxyType({"groups": "a GroupedBatchSampler's groups"})

    def __init__(
        self,
        order: Order,
        groups: Any,
        sizes: Any,
        steps_per_epoch: int | None,
        *,
        is_global: bool,
        drop_last: bool,
    ) -> None:
        super().__init__(order, steps_per_epoch)
        #: Whether a batch is a whole step, which the ranks split.
        self.is_global, self.drop_last = is_global, drop_last
        self._argument = name = "global_batch_size" if is_global else "batch_size"
        self.column = groups_column(groups, order)
        self.sizes: int | dict[_Label, int]
        self._coded_sizes: int | list[tuple[int, int]]
        if not hasattr(sizes, "items"):
            self.sizes = self._coded_sizes = checks.integer(name, sizes, 1)
            return
        if not len(sizes):
            raise ValueError(f"{name} has no groups: {show(sizes)}")
        keyed = ((self._checked_key(label), size) for label, size in sizes.items())
        self.sizes = {key: checks.integer(f"{name}[{key!r}]", size, 1) for key, size in keyed}
        self._coded_sizes = self._by_code(self.sizes)

    def _checked_key(self, label: Any) -> _Label:
        name = f"a key of {self._argument}"
        if self.column.names is None:
            number = int(label) if isinstance(label, bool | np.bool_) else label
            return checks.integer(name, number, -(2**63), 2**64 - 1)
        if not isinstance(label, str):
            raise TypeError(f"{name} must be a group's name, got {show(label)}")
        return str(label)

    def _by_code(self, sizes: dict[_Label, int]) -> list[tuple[int, int]]:
        """(code, size) pairs, which must leave no group out."""
        name, column = self._argument, self.column
        if isinstance(column, SourceNumbers):
            known: Sequence[_Label] = column.names or range(len(column.sources.sizes))
            for label in sorted(sizes.keys() - set(known))[:1]:
                raise ValueError(f"{name} has the key {label!r}, but the sources are {show(known)}")
            for label in sorted(set(known) - sizes.keys())[:1]:
                raise ValueError(f"{name} has no size for the source {label!r}")
        elif column.names is None:  # The packer finds a missing one, so that nothing is read here.
            return [((int(label) + 2**63) % 2**64 - 2**63, size) for label, size in sizes.items()]
        else:
            known, codes = column.names, column.values
            missing = [code for code, label in enumerate(known) if label not in sizes]
            # A name can be listed for rows that a selection has left out.
            for row in np.flatnonzero(np.isin(codes, missing))[:1] if missing else ():
                raise ValueError(f"groups[{row}] is {known[codes[row]]!r}, which {name} lacks")
        return [(code, sizes[label]) for code, label in enumerate(known) if label in sizes]

    @classmethod
    def from_description(cls, saved: dict[str, Any], inputs: Inputs) -> "GroupedBatches":
        groups = saved["groups"]
        if groups != "source":
            groups = inputs.need("groups", not_held("the samples' groups"))
        is_global = saved["batch_size"] is None
        order, steps = order_from(saved["samples"], inputs), inputs.get("steps_per_epoch")
        sizes = _read_sizes(saved["global_batch_size" if is_global else "batch_size"])
        drop_last = checks.flag("state's drop_last", saved["drop_last"])
        return cls(order, groups, sizes, steps, is_global=is_global, drop_last=drop_last)

    @classmethod
    def from_inputs(cls, order: Order, inputs: Inputs) -> "GroupedBatches":
        groups = "source" if inputs.get("group_by_source") else inputs.need("groups", "")
        is_global = inputs.get("global_batch_size") is not None
        why = "grouped batches have a size, or else a --global-batch-size"
        size = inputs.need("global_batch_size" if is_global else "batch_size", why)
        steps, drop_last = inputs.get("steps_per_epoch"), inputs.get("drop_last")
        return cls(order, groups, size, steps, is_global=is_global, drop_last=drop_last)

    def over(self, order: Order) -> "GroupedBatches":
        # A sampler that is swapped in must have its sources where the labels expect them.
        if order is not self.order and order.sources != self.order.sources:
            raise ValueError("sampler has other sources than before: build a new batch sampler")
        return super().over(order)

    def describe(self) -> dict[str, Any]:
        sizes = self.sizes
        return {
            "kind": self.kind,
            "batch_size": None,
            "global_batch_size": None,
            self._argument: sizes if isinstance(sizes, int) else sorted(map(list, sizes.items())),
            "drop_last": self.drop_last,
            **self.column.describe(),
            "samples": self.order.describe(),
        }

    def _as_in(self, saved: dict[str, Any], is_remixed: bool) -> Windowed:
        theirs = _read_sizes(saved.get(self._argument)) if is_remixed else None
        # In a remix groups may come and go, but the largest size sets the windows' length.
        if isinstance(theirs, dict) and isinstance(ours := self.sizes, dict):
            kept = theirs | {label: size for label, size in ours.items() if label in theirs}
            if max(kept.values(), default=0) == max(ours.values()):
                return self.replace(sizes=kept)
        return self

    def _packer(self) -> _core.Packer:
        return _core.Grouping(self._coded_sizes, self.order.shuffled, self.drop_last)

    def layout(self, shard: Shard, *, drop_last: bool, pad: bool) -> Layout:
        if drop_last and not self.drop_last:
            raise ValueError(
                "drop_last=True would drop short batches, but these grouped batches were built "
                "without it: set it on the sampler first"
            )
        return super().layout(shard, drop_last=self.drop_last, pad=pad)

    def plan(self, layout: Layout, start: Position) -> Plan:
        if not self.is_global:
            return super().plan(layout, start)
        if layout.tail == "uneven" and layout.replicas > 1:
            raise ValueError(
                "global_batch_size needs padding, or a short step could leave a rank with no "
                "samples: with pad=False, or to predict, pass batch_size instead"
            )
        sizes: dict[Any, int] = self.sizes if isinstance(self.sizes, dict) else {None: self.sizes}
        for label, size in sizes.items():
            if size % layout.replicas:
                name = "global_batch_size" + ("" if label is None else f"[{label!r}]")
                raise ValueError(f"{name} is {size}, which {layout.replicas} ranks do not divide")
        return SplitPlan(self, layout, start)

    def check_job(self, layout: Layout, saved: Position | None, inputs: Inputs) -> None:
        size = inputs.get("batch_size")
        if size is not None and (self.is_global or size != self.sizes):
            raise ValueError(
                f"this run's {self._argument} is {show(self.sizes)}: omit --batch-size {size}"
            )
        if inputs.get("full_batches") or inputs.get("strided"):
            raise ValueError(f"--full-batches and --strided do not apply to {self.noun}")
        super().check_job(layout._replace(replicas=1) if self.is_global else layout, saved, inputs)


def _read_sizes(saved: Any) -> Any:
    """Sizes as `describe` wrote them, as a constructor takes them."""
    if not isinstance(saved, list):
        return saved
    for pair in saved:
        kinds = list(map(type, pair)) if isinstance(pair, list) else None
        if kinds not in ([int, int], [str, int]) or type(pair[0]) is not type(saved[0][0]):
            raise ValueError(f"state's order is damaged: its batch sizes are {show(saved)}")
    return dict(saved)
