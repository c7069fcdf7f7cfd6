"""What `save_state` and `load_state` keep of a loader that was plainly prepared, or under Ulysses.

Plainly prepared loaders get a file of their own, since `load_state` refuses a checkpoint with too
few registered objects, as every older one would be. DeepSpeed's Ulysses has an adapter that makes
several training steps of each batch, so a checkpoint can fall inside one.
"""

import json
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast
from weakref import WeakKeyDictionary, ref

from shardeck._implicit.accelerate.lookups import accelerator_calling, kind_of, links_of
from shardeck._implicit.accelerate.loops import loop_of
from shardeck._implicit.host import Hosted, dealer_of
from shardeck._implicit.stack import callers
from shardeck._plans import Layout
from shardeck._run import Dealer, Pass, Run

_FILE = "shardeck.json"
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


def note_ulysses(run: Run, layout: Layout) -> None:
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


def join(accelerator: Any) -> None:
    if _save not in accelerator._save_model_state_pre_hook.values():  # noqa: SLF001 (no public list)
        accelerator.register_save_state_pre_hook(_save)
        accelerator.register_load_state_pre_hook(_load)


def _loaders(accelerator: Any) -> Iterator[tuple[str, Any, Dealer]]:
    """Numbered as accelerate numbers the files of its own loaders."""
    for number, loader in enumerate(accelerator._dataloaders):  # noqa: SLF001 (no public list)
        if kind_of(loader) and (links := links_of(loader)):
            yield str(number), loader, dealer_of(next(x for x in links if isinstance(x, Hosted)))


def _save(models: object, weights: object, folder: str) -> None:
    accelerator, states = accelerator_calling(), {}
    for number, _, dealer in _loaders(accelerator):
        loop = loop_of(dealer.cursor.current)
        is_inside = (loop is not None and loop.is_running) or dealer.cursor.resuming is not None
        # Any other starts over anyway. It is probably for evaluation, whose data may change.
        if dealer.run.order.shuffled or dealer.run.gives_laps or is_inside:
            if loop is None and dealer.cursor.current and dealer.cursor.current.is_under_way:
                raise ValueError(
                    "save_state cannot tell how far a batch sampler of your own has read: batch "
                    "with batch_size= or a shardeck batch sampler, or save between epochs"
                )
            states[number] = Saved(dealer).state_dict()
    on_each_node = accelerator.project_configuration.save_on_each_node
    leads_a_node = on_each_node and accelerator.is_local_main_process
    if accelerator.is_main_process or (leads_a_node and not accelerator.dispatch_batches):
        part = Path(folder, f"{_FILE}.{accelerator.process_index}")
        part.write_text(json.dumps(states))
        part.replace(Path(folder, _FILE))


def _load(models: object, folder: str) -> None:
    path = Path(folder, _FILE)
    states = json.loads(path.read_text()) if path.exists() else None
    for number, loader, dealer in _loaders(accelerator_calling()):
        if states is None:  # The release that wrote it did not follow data_seed.
            dealer.run.follow_seed(0)
        elif number in states:
            try:
                Saved(dealer).load_state_dict(states[number])
            except ValueError as error:
                raise ValueError(
                    f"prepared loader {number} is not this checkpoint's: {error}. To start it "
                    "afresh, prepare it after load_state"
                ) from None
            loader.iteration = dealer.cursor.start.epoch + dealer.cursor.start.finished
