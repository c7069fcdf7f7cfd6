"""Keeps the Trainer and the loader at one position, through wrappers and checkpoints."""

import copy
import math
from collections.abc import Iterator
from itertools import islice
from typing import Any, cast

import transformers

from shardeck._base import Position
from shardeck._implicit import dealer_of, layout_of
from shardeck._plans import Scheduled, ScheduledPlan
from shardeck.integrations.accelerate.prepared import PreparedLoader

# Under "stateful_callbacks" in trainer_state.json, so they are written with `global_step`.
STATE_KEY, _SHARED_STEP_KEY = "shardeck", "shardeck_shared_step"
_ESCAPE = "or set ignore_data_skip=True to start the epoch over"


def layers_of(batches: Any) -> Iterator[Any]:
    """An iterable, and all that it wraps: loaders, batch samplers, samplers."""
    found, seen = [batches], {id(batches)}
    for layer in found:
        yield layer
        for value in getattr(layer, "__dict__", {}).values():
            if hasattr(type(value), "__iter__") and id(value) not in seen:
                seen.add(id(value))
                found.append(value)


def loader_inside(batches: Any) -> PreparedLoader | None:
    return next((each for each in layers_of(batches) if isinstance(each, PreparedLoader)), None)


def planned(args: Any, batches: Any, turns: int, until: int | None) -> tuple[Any, Any]:
    """The arguments and batches from which the Trainer plans. A scheduled run is one epoch.

    Skipped updates count, so that the learning rates do not depend on when a skip became known.
    """
    if (loader := loader_inside(batches)) is None or (run := dealer_of(loader).scheduled) is None:
        return args, batches
    if args.max_steps > (num_updates := run.num_updates):
        raise ValueError(f"max_steps is {args.max_steps}, but train_sampler has {num_updates=}")
    epochs = args.num_train_epochs
    if args.max_steps < 0 and epochs not in (1, transformers.TrainingArguments.num_train_epochs):
        raise ValueError(
            f"num_train_epochs={epochs} cannot apply: one pass over train_sampler is the whole "
            f"run of {num_updates} updates"
        )
    args = copy.copy(args)
    args.max_steps = args.max_steps if args.max_steps > 0 else until or num_updates
    return args, range(-(-num_updates * args.gradient_accumulation_steps // turns))


class SharedBatches:
    """DeepSpeed's Ulysses, where a group's processes train on each one's batch in turn.

    Its adapter is made anew for each pass. One holds one iterator for good, so the Trainer could
    neither choose its epoch nor resume it, and would find it empty at each later epoch's start.
    """

    def __init__(self, accelerator: Any, model: Any, loader: Any, turns: int) -> None:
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


class PositionCallback(transformers.TrainerCallback):
    """Records the position after each update. It runs before the callbacks that might save."""

    def __init__(self) -> None:
        #: The update at which a recipe's stage ends, or its batch size changes.
        self.until: int | None = None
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
        if (loader := self.loader) is None:
            return
        saved, dealer = state.stateful_callbacks, dealer_of(loader)
        steps, turns_done = divmod(self._trained, self._turns)
        is_wrapped = self._batches is not loader  # A wrapper may read ahead.
        saved[STATE_KEY] = loader.state_dict(consumed_batches=steps if is_wrapped else None)
        saved.pop(_SHARED_STEP_KEY, None)
        if turns_done:
            saved[_SHARED_STEP_KEY] = self._shape(loader)
        elif not is_wrapped and dealer.scheduled is not None and dealer.position().finished:
            state.max_steps = state.global_step  # Skips end a run sooner than the Trainer expects.

    def stop_if_due(self, args: Any, control: Any) -> None:
        """With skips the data reaches `until` before `global_step` does."""
        if self.loader is None or self.until is None:
            return
        dealer = dealer_of(self.loader)
        run = cast(Scheduled, dealer.scheduled)
        if (update := run.next_update(position := dealer.position())) >= self.until:
            # Or the checkpoint would stand before the skip, in what has ended.
            if update > run.schedule.update_at(position.offset):
                self.loader.seek(update=update)
            control.should_training_stop = True
            control.should_save |= args.save_strategy == "steps"

    def restore(self, args: Any, state: Any) -> None:
        """Puts the loader where the Trainer is, or raises."""
        if (loader := self.loader) is None:
            return
        accumulation = args.gradient_accumulation_steps
        if not args.ignore_data_skip:
            self._load(loader, state)
        if dealer_of(loader).scheduled is not None:  # It goes on from its own position.
            self._check_accumulation(loader, accumulation)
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
        elif STATE_KEY in state.stateful_callbacks:
            try:
                loader.load_state_dict(state.stateful_callbacks[STATE_KEY])
            except ValueError as error:
                raise ValueError(
                    f"train_sampler, train_dataset or the seed is not this checkpoint's: {error}"
                ) from None
        else:
            raise ValueError(
                "this checkpoint was not saved by a shardeck Trainer, so its data order is "
                f"another: resume it with the Trainer that saved it, {_ESCAPE}"
            )

    def _check_accumulation(self, loader: PreparedLoader, accumulation: int) -> None:
        plan = cast(ScheduledPlan, dealer_of(loader).upcoming(layout_of(loader)))
        plan.check()
        needs = {at: steps * self._turns for at, _, steps in plan.changes_of_accumulation()}
        needs = {at: each for at, each in needs.items() if self.until is None or at < self.until}
        advice = "the Trainer cannot vary it, so give ScheduledBatchSampler batch_size=None"
        for number, batches in needs.items():
            if batches != accumulation:
                if set(needs.values()) == {batches}:
                    advice = f"set gradient_accumulation_steps={batches}"
                raise ValueError(
                    f"update {number} of train_sampler has {batches} batches for each process, but "
                    f"gradient_accumulation_steps is {accumulation}: {advice}"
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
        self._callback.stop_if_due(args, control)
        self._callback.record(state)
