"""DeepSpeed's Ulysses, where a group's processes train on each one's batch in turn."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from accelerate import Accelerator

from shardeck._implicit import uses_ulysses
from shardeck._plans import Batching


def check_batching(batching: Batching) -> None:
    if batching.batch_size is None:
        raise ValueError(f"Ulysses needs batches of one size, so it cannot take {batching.noun}")


def check_evaluation(accelerator: Any) -> None:
    handler = accelerator.parallelism_config.sp_handler if uses_ulysses(accelerator) else None
    if not getattr(handler, "sp_disable_in_eval", True):
        raise ValueError(
            "with sp_disable_in_eval=False, Ulysses would take the processes' different batches "
            "for slices of one: leave it on"
        )


class SharedBatches:
    """DeepSpeed's adapter, anew for each pass.

    One adapter holds one iterator for good, so the Trainer could neither choose its epoch nor
    resume it, and would find it empty at each later epoch's first update.
    """

    def __init__(self, accelerator: Accelerator, model: Any, loader: Any, turns: int) -> None:
        self._accelerator, self._model, self._loader = accelerator, model, loader
        self._turns, self._trained = turns, 0

    def __len__(self) -> int:
        return len(self._loader) * self._turns

    def resume(self, trained: int) -> None:
        """The loader is at the start of the step that holds the Trainer's next batch."""
        self._trained = trained % self._turns

    def __iter__(self) -> Iterator[Any]:
        adapter = self._accelerator.deepspeed_ulysses_dl_adapter(self._loader, self._model)
        trained, self._trained = self._trained, 0
        return islice(adapter, trained, None)
