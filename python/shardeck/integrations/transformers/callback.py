"""Keeps the loader's position in the Trainer's checkpoints."""

import math
from typing import Any

import transformers

from shardeck._base import Position
from shardeck._implicit import dealer_of, layout_of
from shardeck.integrations.accelerate.prepared import PreparedLoader
from shardeck.integrations.transformers import updates

# Under "stateful_callbacks" in trainer_state.json, so they are written with `global_step`.
_STATE_KEY, _SHARED_STEP_KEY = "shardeck", "shardeck_shared_step"
_ESCAPE = "or set ignore_data_skip=True to start the epoch over"


class PositionCallback(transformers.TrainerCallback):
    """Records the position after each update. It runs before the callbacks that might save."""

    def __init__(self) -> None:
        self.follow(None, None)

    def join(self, callbacks: list[Any]) -> None:
        """Takes its places among the Trainer's callbacks, which the user may have changed."""
        callbacks[:] = [self, *(other for other in callbacks if other is not self)]
        if not any(isinstance(other, _Afterwards) for other in callbacks):
            callbacks.append(_Afterwards(self))

    def follow(self, loader: PreparedLoader | None, batches: Any) -> None:
        """The Trainer is about to iterate `batches`, which is `loader` or wraps it."""
        self.loader, self._batches = loader, batches
        self._epoch = self._trained = self._resumed_inside = 0
        #: How many of the Trainer's batches each of the loader's becomes.
        self._turns = len(batches) // len(loader) if loader else 1

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.loader is not None:
            self.loader.set_epoch(self._epoch)  # A wrapper may not pass the Trainer's on.
        self._epoch += 1
        self._trained, self._resumed_inside = self._resumed_inside, 0

    def on_substep_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._trained += 1

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._trained += 1
        self.record(state)

    def record(self, state: Any) -> None:
        if self.loader is None:
            return
        saved = state.stateful_callbacks
        if self._batches is self.loader:
            saved[_STATE_KEY] = self.loader.state_dict()
        else:  # A wrapper may read ahead.
            steps = self._trained // self._turns
            saved[_STATE_KEY] = self.loader.state_dict(consumed_batches=steps)
        saved.pop(_SHARED_STEP_KEY, None)
        if self._trained % self._turns:
            saved[_SHARED_STEP_KEY] = self._shape(self.loader)
        elif self._batches is self.loader and updates.is_over(self.loader):
            state.max_steps = state.global_step  # so that the Trainer stops and saves

    def restore(self, args: Any, state: Any) -> None:
        """Puts the loader where the Trainer is, or raises."""
        if (loader := self.loader) is None:
            return
        accumulation = args.gradient_accumulation_steps
        if not args.ignore_data_skip:
            self._load(loader, state)
        if updates.goes_on(loader, args, self._turns):
            return
        # The Trainer works out its position from `global_step` alone.
        per_epoch = max(math.ceil(len(self._batches) / accumulation), 1)
        self._epoch, done = divmod(state.global_step, per_epoch)
        if not args.ignore_data_skip:
            steps, self._resumed_inside = divmod(done * accumulation, self._turns)
            self._check_position(loader, steps, state.stateful_callbacks.get(_SHARED_STEP_KEY))

    def _load(self, loader: PreparedLoader, state: Any) -> None:
        dealer = dealer_of(loader)
        if not state.global_step:
            is_loaded = dealer.cursor.resuming not in (None, Position(0))
            if is_loaded or (not dealer.cursor.finished and dealer.steps_done(layout_of(loader))):
                raise ValueError(
                    "train_sampler holds a loaded or sought position, but training starts at "
                    "step 0: pass resume_from_checkpoint, or build a new sampler"
                )
            dealer.seek(Position(0))
        elif _STATE_KEY in state.stateful_callbacks:
            try:
                loader.load_state_dict(state.stateful_callbacks[_STATE_KEY])
            except ValueError as error:
                raise ValueError(
                    f"train_sampler, train_dataset or the seed is not this checkpoint's: {error}"
                ) from None
        else:
            raise ValueError(
                "this checkpoint was not saved by a shardeck Trainer, so its data order is "
                f"another: resume it with the Trainer that saved it, {_ESCAPE}"
            )

    def _check_position(self, loader: PreparedLoader, steps: int, saved_shape: object) -> None:
        if saved_shape != (self._shape(loader) if self._resumed_inside else None):
            raise ValueError(
                "this resume falls inside a step that Ulysses shares among processes: keep the "
                f"processes, batch size and sp_size as they were, {_ESCAPE}"
            )
        dealer = dealer_of(loader)
        epoch, done = dealer.next_start().epoch, dealer.steps_done(layout_of(loader))
        if (epoch, done) != (self._epoch, steps):
            raise ValueError(
                f"the Trainer resumes at epoch {self._epoch}, batch {steps}, but the data at epoch "
                f"{epoch}, batch {done}: keep the global batch size (processes x batch size x "
                "accumulation) as it was, and under drop_last or with token batches the "
                f"accumulation too, {_ESCAPE}"
            )

    def _shape(self, loader: PreparedLoader) -> dict[str, int]:
        layout = layout_of(loader)
        return {"replicas": layout.replicas, "batch_size": layout.batch_size, "turns": self._turns}


class _Afterwards(transformers.TrainerCallback):
    """Runs after the user's callbacks, which may peek at the loader, remix its state or skip."""

    def __init__(self, callback: PositionCallback) -> None:
        self._callback = callback

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._callback.restore(args, state)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._callback.record(state)
