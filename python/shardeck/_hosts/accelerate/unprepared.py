"""No host is calling. But the loader may yet be prepared, or be read under `accumulate`."""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, cast
from weakref import WeakKeyDictionary

from shardeck._hosts.accelerate import schedulers
from shardeck._hosts.accelerate.lookups import HELPER, accelerator_calling
from shardeck._plans.scheduled import ScheduledPlan
from shardeck._run.host import Host
from shardeck._run.passes import Pass
from shardeck._run.reader import LoaderReader, Reader

# The readers of scheduled runs, until `accumulate` has been checked against their pass.
_UNCHECKED: "WeakKeyDictionary[Reader, None]" = WeakKeyDictionary()


class Unprepared(Host):
    def length(self, reader: Reader) -> int:
        schedulers.note_length(reader.stream)
        return super().length(reader)

    def open(self, reader: Reader) -> tuple[Pass, Iterator[Iterable[Any]]]:
        _watch_accumulate(reader)
        return super().open(reader)

    def before_pass(self, reader: LoaderReader) -> bool:
        _watch_accumulate(reader)
        return super().before_pass(reader)


def _watch_accumulate(reader: Reader) -> None:
    module = sys.modules.get("accelerate.state")
    # All GradientStates share their attributes, and `accumulate` calls this one.
    if module and reader.scheduled and (shared := module.GradientState._shared_state):  # noqa: SLF001
        shared["_set_sync_gradients"], _UNCHECKED[reader] = _set_sync_gradients, None


def _set_sync_gradients(sync_gradients: bool) -> None:
    state = sys.modules["accelerate.state"].GradientState()
    type(state)._set_sync_gradients(state, sync_gradients)  # noqa: SLF001
    accelerator = accelerator_calling() if _UNCHECKED else None
    if accelerator is None or "accumulate" in vars(accelerator):  # which the helper has replaced
        return
    for reader in list(_UNCHECKED):
        if (running := reader.cursor.current) is not None and running.is_open:
            for update in cast(ScheduledPlan, running.plan).changes_of_accumulation():
                if update.accumulation != state.num_steps:
                    raise ValueError(
                        f"the ScheduledBatchSampler has {update.accumulation} batches a rank in "
                        f"update {update.number}, but accelerator.accumulate goes by "
                        f"gradient_accumulation_steps={state.num_steps}: use {HELPER}"
                    )
        del _UNCHECKED[reader]
