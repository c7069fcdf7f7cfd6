"""Batches under a token budget."""

from types import MappingProxyType
from typing import Any

from shardeck import _core
from shardeck._base import Indices, Inputs, Position, another_order, checks, not_held, show
from shardeck._orders import Order, order_from
from shardeck._plans.base import Layout
from shardeck._plans.columns import Column
from shardeck._plans.windowed import Windowed

_SECONDS = (
    ". For seconds, count in a smaller unit, such as np.ceil(seconds * 100).astype(int), and give "
    "max_tokens in that unit too"
)
# A description has these only if they differ, so that older states stay as they were.
_DEFAULTS = MappingProxyType({"max_rows": None, "too_long": "raise"})


class _Lengths(Column):
    def at(self, indices: Indices) -> Indices:
        lengths = super().at(indices)
        if self.values.dtype.kind == "u" and self.values.itemsize == 8:
            lengths[lengths < 0] = checks.MAX_SIZE  # so that a huge one is not reported as negative
        return lengths


class TokenBatches(Windowed):
    kind = "tokens"
    noun = unit = "token batches"
    arrays = MappingProxyType({"lengths": "a TokenBatchSampler's lengths"})

    def __init__(
        self,
        order: Order,
        lengths: Any,
        max_tokens: int,
        cost: str,
        steps_per_epoch: int | None,
        max_rows: int | None = None,
        too_long: str = "raise",
    ) -> None:
        lengths = checks.vector("lengths", lengths, integers=True, hint=_SECONDS)
        self.column = _Lengths("lengths", lengths, order)
        self.max_tokens = checks.integer("max_tokens", max_tokens, 1)
        self.max_rows = None if max_rows is None else checks.integer("max_rows", max_rows, 1)
        if cost not in ("padded", "sum"):
            raise ValueError(f"cost must be 'padded' or 'sum', got {show(cost)}")
        if too_long not in ("raise", "alone"):
            raise ValueError(f"too_long must be 'raise' or 'alone', got {show(too_long)}")
        self.cost, self.too_long = cost, too_long
        super().__init__(order, steps_per_epoch)

    @classmethod
    def from_description(cls, saved: dict[str, Any], inputs: Inputs) -> "TokenBatches":
        lengths = inputs.need("lengths", not_held("the samples' lengths"))
        order, steps = order_from(saved["samples"], inputs), inputs.get("steps_per_epoch")
        options: dict[str, Any] = {name: saved[name] for name in _DEFAULTS if name in saved}
        return cls(order, lengths, saved["max_tokens"], saved["cost"], steps, **options)

    @classmethod
    def from_inputs(cls, order: Order, inputs: Inputs) -> "TokenBatches":
        lengths = inputs.need("lengths", "token batches need each sample's length")
        cost, steps = inputs.get("cost", "padded"), inputs.get("steps_per_epoch")
        options = {name: inputs.get(name, default) for name, default in _DEFAULTS.items()}
        return cls(order, lengths, inputs.get("max_tokens"), cost, steps, **options)

    def describe(self) -> dict[str, Any]:
        options = {"max_rows": self.max_rows, "too_long": self.too_long}
        return {
            "kind": self.kind,
            "max_tokens": self.max_tokens,
            "cost": self.cost,
            **{name: value for name, value in options.items() if value != _DEFAULTS[name]},
            **self.column.describe(),
            "samples": self.order.describe(),
        }

    def _as_in(self, saved: dict[str, Any], is_remixed: bool) -> Windowed:
        theirs = _DEFAULTS | saved
        if saved.get("kind") == self.kind and theirs["max_rows"] != self.max_rows:
            raise another_order("max_rows", theirs["max_rows"], self.max_rows)
        # `too_long` may change, since it moves no batch of a run that has not raised.
        return self.replace(too_long=theirs["too_long"])

    def agreed_on(self, *, thorough: bool) -> dict[str, object]:
        options = {"max_rows": self.max_rows, "too_long": self.too_long}
        return super().agreed_on(thorough=thorough) | options

    def check_job(self, layout: Layout, saved: Position | None, inputs: Inputs) -> None:
        has_size = inputs.get("batch_size") is not None
        if has_size or inputs.get("full_batches") or inputs.get("strided"):
            raise ValueError(
                f"--batch-size, --full-batches and --strided do not apply to {self.noun}"
            )
        super().check_job(layout, saved, inputs)

    def _packer(self) -> _core.Packer:
        padded, alone = self.cost == "padded", self.too_long == "alone"
        return _core.Budget(self.max_tokens, padded, self.max_rows, alone)
