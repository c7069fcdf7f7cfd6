"""The updates of a run with no recipe. torchtitan tells a loader nothing of its steps."""

from collections.abc import Mapping
from typing import Any

from torchtitan.trainer import Trainer

from shardeck._base import to_json
from shardeck._implicit import calling_instance, dealer_of
from shardeck._plans import BatchSchedule, Scheduled
from shardeck._state import codec
from shardeck._torch import DataLoader, Sampler, ScheduledBatchSampler
from shardeck.integrations.torchtitan.config import Config

#: Longer than any run.
_ENDLESS = 2**40


def microbatches_to_balance(config: Config) -> int | None:
    """How many a rank has in a step. None unless this is a training loader that balances them."""
    if not config.balance:
        return None
    if (trainer := calling_instance(Trainer)) is None:
        raise TypeError(
            "with balance=True the loader must be built by torchtitan's Trainer or by a subclass, "
            "which knows the size of a step. In a loop of your own, use a ScheduledBatchSampler"
        )
    if hasattr(trainer, "dataloader"):  # so this one is the validator's
        return None
    if not config.repeat:
        raise ValueError("balance=True needs whole steps, which repeat=False does not promise")
    return int(trainer.gradient_accumulation_steps * trainer.num_pp_microbatches)


def endless(sampler: Sampler, rows: int, ranks: int, balanced: int | None) -> ScheduledBatchSampler:
    """Unless it is balanced, each microbatch is an update, so a state is exact after any of them.

    Either way torchtitan's steps are runs of consecutive samples, whatever the ranks.
    """
    size = rows * ranks * (balanced or 1)
    return ScheduledBatchSampler(sampler, rows, size, _ENDLESS, balance=bool(balanced))


def load(loader: DataLoader[Any], state: Mapping[str, Any], remix: bool) -> None:
    """Only the state's position counts, so its past is cut into updates of the present size."""
    dealer, (position, saved) = dealer_of(loader), codec.read(state)
    if (
        (run := dealer.scheduled) is None
        or saved.get("kind") != Scheduled.kind
        or saved.get("skips")
    ):
        return loader.load_state_dict(dict(state), remix=remix)
    size = list(run.given)[-1][1]
    sizes = BatchSchedule([(0, position.offset % size or size), (1, size)])
    dealer.set_batching(run.replace(given=sizes, schedule=sizes))
    try:
        order = to_json(saved | {"schedule": list(sizes)})
        loader.load_state_dict({**state, "order": order}, remix=remix)
    except BaseException:
        dealer.set_batching(run)
        raise
