"""No host is calling. But the loader may yet be prepared, or be read under `accumulate`."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, cast
from weakref import WeakKeyDictionary

from shardeck._implicit.accelerate import schedulers
from shardeck._implicit.accelerate.lookups import HELPER, accelerator_calling
from shardeck._implicit.host import Host
from shardeck._plans import ScheduledPlan
from shardeck._run import Dealer, LoaderDealer, Pass

# The dealers of scheduled runs, until `accumulate` has been checked against their pass.
_UNCHECKED: "WeakKeyDictionary[Dealer, None]" = WeakKeyDictionary()


class Unprepared(Host):
    def length(self, dealer: Dealer) -> int:
        schedulers.note_length(dealer.run)
        return super().length(dealer)

    def open(self, dealer: Dealer) -> tuple[Pass, Iterator[Iterable[Any]]]:
        _watch_accumulate(dealer)
        return super().open(dealer)

    def before_pass(self, dealer: LoaderDealer) -> bool:
        _watch_accumulate(dealer)
        return super().before_pass(dealer)


def _watch_accumulate(dealer: Dealer) -> None:
    module = sys.modules.get("accelerate.state")
    # All GradientStates share their attributes, and `accumulate` calls this one.
    if module and dealer.scheduled and (shared := module.GradientState._shared_state):  # noqa: SLF001
        shared["_set_sync_gradients"], _UNCHECKED[dealer] = _set_sync_gradients, None


def _set_sync_gradients(sync_gradients: bool) -> None:
    state = sys.modules["accelerate.state"].GradientState()
    type(state)._set_sync_gradients(state, sync_gradients)  # noqa: SLF001
    accelerator = accelerator_calling() if _UNCHECKED else None
    if accelerator is None or "accumulate" in vars(accelerator):  # which the helper has replaced
        return
    for dealer in list(_UNCHECKED):
        if (running := dealer.cursor.current) is not None and running.is_open:
            for update in cast(ScheduledPlan, running.plan).changes_of_accumulation():
                if update.accumulation != state.num_steps:
                    raise ValueError(
                        f"the ScheduledBatchSampler has {update.accumulation} batches a rank in "
                        f"update {update.number}, but accelerator.accumulate goes by "
                        f"gradient_accumulation_steps={state.num_steps}: use {HELPER}"
                    )
        del _UNCHECKED[dealer]
