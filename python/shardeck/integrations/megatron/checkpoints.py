"""The loader's state in Megatron's checkpoints.

It lies among the saved arguments, which every format holds. Megatron's hook for loaders writes
files of its own, which it never loads, and fails under virtual pipeline stages.
"""

import json
from collections import OrderedDict
from typing import Any

from megatron.training import get_args, get_train_state
from megatron.training.checkpointing import _load_base_checkpoint, resolve_checkpoint_load_dir

from shardeck._base import to_json
from shardeck._plans import BatchSchedule, skips
from shardeck._state import codec

#: The argument's name. It is part of what users have stored.
ARGUMENT = "shardeck_state"


class _StateWhenSaved:
    """Pickles as the state at Megatron's own count, so it is right on ranks that never read."""

    def __init__(self, state: dict[str, Any]) -> None:
        self._state = state

    def __reduce__(self) -> tuple[Any, ...]:
        state = self._state | {"position": get_train_state().consumed_train_samples}
        # torch's safe unpickler takes this class, so a checkpoint opens without shardeck.
        return OrderedDict, (), None, None, iter(state.items())


def to_load(saved: dict[str, Any], **fields: Any) -> dict[str, Any]:
    """Megatron makes its own skips, by drawing batches and dropping them."""
    return _changed(saved, skips=[], **fields)


def attach(run: Any, loader: Any, saved: Any) -> None:
    """Puts the loader's state into every later checkpoint."""
    update = get_train_state().iteration
    # The skips are noted only for the `shardeck` command.
    made = skips.from_description(codec.read(saved)[1].get("skips")) if saved else ()
    noted = [(start, min(stop, update)) for start, stop in made]
    noted += [(each - 1, each) for each in run.train.iterations_to_skip if each > update]
    state = _changed(loader.state_dict(), skips=skips.merged(noted))
    setattr(get_args(), ARGUMENT, _StateWhenSaved(state))


def past_of(state: dict[str, Any]) -> BatchSchedule:
    return BatchSchedule(codec.read(state)[1].get("schedule", ()))


def _changed(state: dict[str, Any], **fields: Any) -> dict[str, Any]:
    return state | {"order": to_json(json.loads(state["order"]) | fields)}


def resumed_state(run: Any, *, adopt: bool, cure: str | None = None) -> dict[str, Any] | None:
    """The state of the checkpoint that Megatron has loaded, at the place where it goes on.

    `cure` is the advice for a run that cannot adopt a checkpoint.
    """
    counters = get_train_state()
    update, samples = counters.iteration, counters.consumed_train_samples
    if samples < update or (samples and not update):
        raise ValueError(
            f"the checkpoint is at iteration {update}, but its consumed_train_samples is "
            f"{samples}: pass --finetune to start a new run from its weights"
        )
    if not update or counters.effective_finetune:
        return None
    folder, _ = resolve_checkpoint_load_dir(run.checkpoint)
    saved, place, *_ = _load_base_checkpoint(
        folder, rank0=True, use_megatron_fsdp=run.ddp.use_megatron_fsdp
    )
    state = getattr(saved.get("args"), ARGUMENT, None)
    if state is None:
        problem = "has no state of shardeck's, so another loader chose its samples"
        outcome = "The run then goes on in shardeck's order, and may repeat samples that it has had"
    else:
        position = codec.read(state)[0].offset
        if position == samples or run.checkpoint.override_ckpt_iteration is not None:
            position = past_of(state).samples_before(update)
        state = dict(state, position=samples)
        if position == samples:
            return state
        problem = (
            f"puts iteration {update} at {position:,} samples, but Megatron goes on from iteration "
            f"{update} with a consumed_train_samples of {samples:,}"
        )
        outcome = "The run then goes on from Megatron's count, and skips or repeats the difference"
    if not adopt:
        cure = cure or (
            "To keep its iteration and optimizer, resume once with DatasetProvider(adopt=True). "
            f"{outcome}"
        )
        raise ValueError(f"the checkpoint {place} {problem}. {cure}")
    return state
