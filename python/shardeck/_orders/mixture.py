"""A weighted blend of sources, and its reweighting in the middle of a run."""

import bisect
import itertools
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from shardeck import _core
from shardeck._base import checks
from shardeck._base.checks import MAX_SIZE, show
from shardeck._base.described import Inputs
from shardeck._orders import schedule
from shardeck._orders.base import Order
from shardeck._orders.schedule import Schedule


class SourceUse(NamedTuple):
    source: str
    size: int
    weight: float
    draws: int
    laps: float


class Mixture(Order):
    kind = "mixture"
    covers_dataset = False
    _caches = ("json", "_latest", "_blend", "_starts")

    def __init__(
        self,
        sizes: Sequence[int],
        names: list[str] | None,
        weights: Any,
        epoch_size: int,
        seed: int,
    ) -> None:
        if not sizes:
            raise ValueError("sources is empty")
        for source, total in enumerate(itertools.accumulate(sizes)):
            if total > MAX_SIZE:
                raise ValueError(
                    f"{schedule.label(names, source)}, of size {sizes[source]}, "
                    "takes the sources' total past 2**63 - 1"
                )
        super().__init__(checks.integer("epoch_size", epoch_size, 1), sum(sizes), seed)
        self.sizes, self.names = list(sizes), names
        self.schedule = schedule.parse(weights, sizes, names)
        #: After a remix, the schedule really followed: the saved run's past, then `schedule`.
        self.remixed: Schedule | None = None

    @classmethod
    def from_description(cls, saved: dict[str, Any], inputs: Inputs | None = None) -> "Mixture":
        try:
            sizes = [checks.integer("a source's size", size) for size in saved["sizes"]]
            names = saved["names"]
            if names is not None and (not isinstance(names, list) or len(names) != len(sizes)):
                raise ValueError(f"names are {show(names)}")
            mixture = cls(sizes, names, saved["weights"], saved["epoch_size"], saved["seed"])
            if saved["remixed"] is not None:
                mixture.remixed = schedule.parse(saved["remixed"], sizes, names)
        except KeyError as error:
            raise ValueError(f"state's order is missing the field {error}") from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"state's order is damaged: {error}") from None
        return mixture

    def describe(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "epoch_size": self.size,
            "seed": self.seed,
            "sizes": self.sizes,
            "names": self.names,
            "weights": [list(phase) for phase in self.schedule],
            "remixed": self.remixed,
        }

    @property
    def source_names(self) -> list[str]:
        return self.names or [str(source) for source in range(len(self.sizes))]

    @property
    def followed(self) -> Schedule:
        return self.remixed or self.schedule

    @cached_property
    def _blend(self) -> _core.Mixture:
        return _core.Mixture(self.sizes, self.followed, self.seed_bits)

    def _build(self, epoch: int) -> _core.Order:
        return self._blend.epoch(epoch, self.size)

    @cached_property
    def _starts(self) -> list[int]:
        return [0, *itertools.accumulate(self.sizes)]

    def source_of(self, index: int) -> tuple[str, int]:
        at = bisect.bisect_right(self._starts, index) - 1
        return self.names[at] if self.names else str(at), index - self._starts[at]

    def check_epoch(self, epoch: Any) -> int:
        return checks.integer("epoch", epoch, 0, MAX_SIZE // self.size - 1)

    def continuing(self, saved: dict[str, Any], epoch: int, position: int, remix: bool) -> Order:
        self.check_same(saved, but=("sizes", "names", "weights", "remixed"))
        cut = self.check_epoch(epoch) * self.size + position
        past = Mixture.from_description(saved)
        if (past.sizes, past.names) == (self.sizes, self.names):
            if self.schedule == past.followed:
                return self._following(self.schedule)
            if self.schedule == past.schedule:
                return self._following(past.followed)
        # Frameworks load without `remix`, so a state that this order has remixed loads again.
        if not remix and self.remixed != self._spliced(past, cut):
            hint = (
                ". To change weights or append sources, call load_state_dict with remix=True; "
                "under a framework, do so before it loads the checkpoint"
            )
            self.check_same(saved, but=("remixed",), hint=hint)
        kept = len(past.sizes)
        start = self.replace(sizes=self.sizes[:kept], names=self.names and self.names[:kept])
        hint = ". A remix may append sources, but not change, reorder or remove them"
        start.check_same(saved, but=("weights", "remixed"), hint=hint)
        return self._following(self._spliced(past, cut))

    def _spliced(self, past: "Mixture", cut: int) -> Schedule:
        return schedule.splice(past.followed, self.schedule, cut)

    def _following(self, followed: Schedule) -> "Mixture":
        if followed == self.followed:
            return self
        return self.replace(remixed=None if followed == self.schedule else followed)

    def usage(self, epochs: Any) -> list[SourceUse]:
        """What the first `epochs` epochs take from each source."""
        end = checks.integer("epochs", epochs, 1, MAX_SIZE // self.size) * self.size
        shares, draws = schedule.mean_shares(self.followed, end), self._blend.draws_before(end)
        return [
            SourceUse(name, size, share, drawn, drawn / max(size, 1))
            for name, size, share, drawn in zip(
                self.source_names, self.sizes, shares, draws, strict=True
            )
        ]
