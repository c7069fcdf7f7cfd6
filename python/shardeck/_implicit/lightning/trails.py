"""Where training left each run. Its cursor will not do: validation and workers move that too."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from shardeck._base import Position
from shardeck._implicit.lightning import counts
from shardeck._implicit.lightning.fit_loop import Training
from shardeck._run import Pass, Run


class Trail:
    """A pass that a fit loop trains on."""

    def __init__(self, training: Training, pass_: Pass) -> None:
        self.plan, self.batches, self._unit = pass_.plan, training.batches, training.unit
        self._first = self.batches.total.processed
        # Our loader's own count is better, since a step may draw several batches.
        self._pass = pass_ if training.dealer.in_loader else None

    @property
    def position(self) -> Position:
        total = self.batches.total
        if self._pass is None:
            return self.plan.position_after((total.processed - self._first) * self._unit)
        has_failed = self.batches.current.ready > self.batches.current.processed
        return self.plan.position_after(max(self._pass.taken - has_failed, 0))

    @property
    def is_over(self) -> bool:
        return counts.is_over(self.batches)


@dataclass
class Trial:
    """The Tuner's run, or a `fast_dev_run`, which leaves a run where it found it."""

    position: Position
    is_over = False


TRAILS: "WeakKeyDictionary[Run, Trail | Trial]" = WeakKeyDictionary()


def state_in(saved: Any) -> dict[str, Any] | None:
    """Our state, in a checkpoint's entry for our loader or for torchdata's."""
    for key in ("_snapshot", "_main_snapshot", "_sampler_iter_state", "sampler_iter_state"):
        saved = saved.get(key, saved) if isinstance(saved, dict) else None
    return saved if isinstance(saved, dict) and "order" in saved else None
