"""State under DeepSpeed's Ulysses, whose adapter makes several training steps of each batch."""

from collections import deque
from typing import Any, cast
from weakref import WeakKeyDictionary, ref

from shardeck._hosts.stack import callers
from shardeck._plans.layout import Layout
from shardeck._run.passes import Pass
from shardeck._run.reader import Reader
from shardeck._run.stream import Stream

_ADAPTERS: "WeakKeyDictionary[Stream, ref[Any]]" = WeakKeyDictionary()
# Of a batch that was saved half trained on: the steps that were done, and the job's shape.
_LOADED: "WeakKeyDictionary[Stream, list[int]]" = WeakKeyDictionary()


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


def note_pass(stream: Stream, layout: Layout) -> None:
    frames = callers("deepspeed.runtime.sequence_parallel")
    if (adapter := next((frame.f_locals["self"] for frame in frames), None)) is None:
        return
    _ADAPTERS[stream] = ref(adapter)
    if stream in _LOADED:
        done, *shape = _LOADED[stream]
        if shape != _shape(layout, adapter):
            raise ValueError(
                "this checkpoint falls inside a batch that Ulysses shares among processes: keep "
                f"the processes, batch size and sp_size as they were, {shape}"
            )
        adapter.micro_batches = _Steps()
        adapter.micro_batches.done = done
        del _LOADED[stream]


class Saved:
    """What `save_state` and `load_state` use of a reader."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def _adapter(self) -> Any:
        return _ADAPTERS.get(self._reader.stream, lambda: None)()

    def state_dict(self) -> dict[str, Any]:
        reader, adapter = self._reader, self._adapter()
        position, shared = reader.position(), _LOADED.get(reader.stream)
        if adapter is not None and adapter.micro_batches:
            pass_ = cast(Pass, reader.cursor.current)
            position = pass_.plan.position_after(pass_.used - 1)
            done = adapter.sp_world_size - len(adapter.micro_batches)
            shared = [done, *_shape(pass_.plan.layout, adapter)]
        state = reader.state_at(position)
        return {"loader": state, "ulysses": shared} if shared else state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._reader.load(state.get("loader", state), remix=False)
        _LOADED.pop(self._reader.stream, None)
        if "ulysses" in state:
            _LOADED[self._reader.stream] = state["ulysses"]
        if (adapter := self._adapter()) is not None:
            adapter.micro_batches.clear()
