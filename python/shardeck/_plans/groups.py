"""Batches that hold one group each."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from shardeck import _core
from shardeck._base import Indices, Inputs, Position, Shard, checks, not_held, show
from shardeck._orders import Order, order_from
from shardeck._plans import per_sample
from shardeck._plans.base import Plan
from shardeck._plans.group_labels import Label, labels_of
from shardeck._plans.layout import Layout
from shardeck._plans.split import SplitPlan
from shardeck._plans.windowed import Windowed

Sizes = int | dict[Label, int]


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
        self.labels = labels_of(groups, order)
        self.sizes = self._checked(sizes)
        self._coded_sizes = (
            self.labels.coded(self._argument, self.sizes)
            if isinstance(self.sizes, dict)
            else self.sizes
        )

    @property
    def _argument(self) -> str:
        return "global_batch_size" if self.is_global else "batch_size"

    def _checked(self, sizes: Any) -> Sizes:
        name = self._argument
        if not hasattr(sizes, "items"):
            return checks.integer(name, sizes, 1)
        if not len(sizes):
            raise ValueError(f"{name} has no groups: {show(sizes)}")
        keyed = ((self.labels.checked(name, label), size) for label, size in sizes.items())
        return {key: checks.integer(f"{name}[{key!r}]", size, 1) for key, size in keyed}

    @classmethod
    def from_description(cls, saved: dict[str, Any], inputs: Inputs) -> "GroupedBatches":
        groups = saved["groups"]
        if groups != "source":
            groups = inputs.need("groups", not_held("the samples' groups"))
        is_global = saved["batch_size"] is None
        return cls(
            order_from(saved["samples"], inputs),
            groups,
            _read_sizes(saved["global_batch_size" if is_global else "batch_size"]),
            inputs.get("steps_per_epoch"),
            is_global=is_global,
            drop_last=checks.flag("state's drop_last", saved["drop_last"]),
        )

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
            **self.labels.describe(),
            "samples": self.order.describe(),
        }

    def _check_same_packing(self, saved: dict[str, Any], is_remixed: bool) -> None:
        own = self
        if is_remixed:
            own = own.replace(labels=self.labels.before_remix(saved.get("groups")))
            theirs, ours = _read_sizes(saved.get(self._argument)), self.sizes
            # Groups may come and go, but the largest size sets the windows' length.
            if isinstance(theirs, dict) and isinstance(ours, dict):
                kept = theirs | {label: size for label, size in ours.items() if label in theirs}
                if max(kept.values(), default=0) == max(ours.values()):
                    own = own.replace(sizes=kept)
        moved = is_remixed and self.order.rearranges(saved.get("samples"))
        moved = moved and "source" not in (saved.get("groups"), self.labels.describe()["groups"])
        own.check_same(saved, but=("samples", *(("groups", "groups_digest") if moved else ())))

    def agreed_on(self, *, thorough: bool) -> dict[str, object]:
        fields = super().agreed_on(thorough=thorough)
        if thorough:
            fields["the digest of groups"] = self.labels.thorough_digest()
        return fields

    @property
    def packer(self) -> _core.Packer:
        return _core.Grouping(self._coded_sizes, self.order.shuffled, self.drop_last)

    def values(self, indices: Indices) -> Indices:
        return self.labels.codes_at(indices)

    def digest(self, indices: Indices) -> int:
        return per_sample.fingerprint(self.labels.meaning(self.values(indices)))

    def layout(self, shard: Shard, *, drop_last: bool, pad: bool) -> Layout:
        if drop_last and not self.drop_last:
            raise ValueError(
                "drop_last=True would drop short batches, but these grouped batches were built "
                "without it: set it on the sampler first"
            )
        return super().layout(shard, drop_last=self.drop_last, pad=pad)

    def _plan(self, layout: Layout, start: Position) -> Plan:
        if not self.is_global:
            return super()._plan(layout, start)
        if layout.tail == "uneven" and layout.replicas > 1:
            raise ValueError(
                "global_batch_size needs padding, or a short step could leave a rank with no "
                "samples: with pad=False, or to predict, pass batch_size instead"
            )
        sizes: Mapping[Any, int] = (
            self.sizes if isinstance(self.sizes, dict) else {None: self.sizes}
        )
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
        self._check_steps(layout._replace(replicas=1) if self.is_global else layout, saved)


def _read_sizes(saved: Any) -> Any:
    """Sizes as `describe` wrote them, as a constructor takes them."""
    if not isinstance(saved, list):
        return saved
    for pair in saved:
        kinds = list(map(type, pair)) if isinstance(pair, list) else None
        if kinds not in ([int, int], [str, int]) or type(pair[0]) is not type(saved[0][0]):
            raise ValueError(f"state's order is damaged: its batch sizes are {show(saved)}")
    return dict(saved)
