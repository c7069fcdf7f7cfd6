"""Puts plainly prepared loaders in `save_state` and `load_state`.

They get a file of their own, since `load_state` refuses a checkpoint with too few registered
objects, as every older one would be.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shardeck._implicit.accelerate.lookups import accelerator_calling, kind_of, links_of
from shardeck._implicit.accelerate.loops import loop_of
from shardeck._implicit.accelerate.ulysses import Saved
from shardeck._implicit.host import Hosted, dealer_of
from shardeck._run import Dealer

_FILE = "shardeck.json"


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
    if accelerator.is_main_process or (
        on_each_node and accelerator.is_local_main_process and not accelerator.dispatch_batches
    ):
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
