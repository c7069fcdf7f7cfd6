"""State under DeepSpeed's Ulysses, whose adapter makes several training steps of each batch."""

from collections import deque
from typing import Any, cast
from weakref import WeakKeyDictionary, ref

from shardeck._implicit.stack import callers
from shardeck._plans import Layout
from shardeck._run import Dealer, Pass, Run

_ADAPTERS: "WeakKeyDictionary[Run, ref[Any]]" = WeakKeyDictionary()
# Of a batch that was saved half trained on: the steps that were done, and the job's shape.
_LOADED: "WeakKeyDictionary[Run, list[int]]" = WeakKeyDictionary()


class _Steps(deque[Any]):
    """The adapter's queue, which leaves out the first steps that it is given."""

    done = 0

    def append(self, step: Any) -> None:
        if self.done:
            self.done -= 1
        else:
            super().append(step)


def _shape(layout: Layout, adapter: Any) -> list[int]:
    return [layout.replicas, layout.batch_size, adapter.sp_world_size]


def note_pass(run: Run, layout: Layout) -> None:
    frames = callers("deepspeed.runtime.sequence_parallel")
    if (adapter := next((frame.f_locals["self"] for frame in frames), None)) is None:
        return
    _ADAPTERS[run] = ref(adapter)
    if run in _LOADED:
        done, *shape = _LOADED[run]
        if shape != _shape(layout, adapter):
            raise ValueError(
                "this checkpoint falls inside a batch that Ulysses shares among processes: keep "
                f"the processes, batch size and sp_size as they were, {shape}"
            )
        adapter.micro_batches = _Steps()
        adapter.micro_batches.done = done
        del _LOADED[run]


class Saved:
    """What `save_state` and `load_state` use of a dealer."""

    def __init__(self, dealer: Dealer) -> None:
        self._dealer = dealer

    def _adapter(self) -> Any:
        return _ADAPTERS.get(self._dealer.run, lambda: None)()

    def state_dict(self) -> dict[str, Any]:
        dealer, adapter = self._dealer, self._adapter()
        position, shared = dealer.position(), _LOADED.get(dealer.run)
        if adapter is not None and adapter.micro_batches:
            pass_ = cast(Pass, dealer.cursor.current)
            position = pass_.plan.position_after(pass_.used - 1)
            done = adapter.sp_world_size - len(adapter.micro_batches)
            shared = [done, *_shape(pass_.plan.layout, adapter)]
        state = dealer.state_at(position)
        return {"loader": state, "ulysses": shared} if shared else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._dealer.load(state.get("loader", state), remix=False)
        _LOADED.pop(self._dealer.run, None)
        if "ulysses" in state:
            _LOADED[self._dealer.run] = state["ulysses"]
        if (adapter := self._adapter()) is not None:
            adapter.micro_batches.clear()
