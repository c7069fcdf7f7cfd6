"""Makes `gather_for_metrics` drop all padding, and not only that at the end of the last step."""

import sys
from collections.abc import Callable
from functools import partial
from itertools import compress
from typing import Any
from weakref import WeakKeyDictionary

from shardeck._plans import Plan
from shardeck._run import Topology

#: For what accelerate takes to be its active loader: the plan and step of the loop's batch.
STEPS: "WeakKeyDictionary[Any, Callable[[], tuple[Plan, int] | None]]" = WeakKeyDictionary()


def rows_to_keep(plan: Plan, topology: Topology) -> int:
    """How many gathered rows of the last step accelerate itself should keep, or 0 for all."""
    # accelerate gathers from model-parallel peers too, and a cut would then lose real rows.
    return 0 if topology.has_peers(plan.layout.replicas) else plan.rows_before_padding()


def join(accelerator: Any) -> None:
    vars(accelerator).setdefault("gather_for_metrics", partial(_gather, accelerator))


def _gather(accelerator: Any, input_data: Any, use_gather_object: bool = False) -> Any:
    state, utils = accelerator.gradient_state, sys.modules["accelerate.utils"]
    at = STEPS.get(state.active_dataloader, lambda: None)() if state.in_dataloader else None
    is_cut = state.end_of_dataloader and state.remainder > 0
    is_real: list[bool] = []
    if at and not is_cut and accelerator.num_processes > 1 and _is_padded(*at):
        plan, step = at
        rows = range(len(plan.array(step)))
        is_real = utils.gather_object([row < plan.real_rows(step) for row in rows])
    gathered = type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    if not is_real:
        return gathered

    def real_rows(tensor: Any) -> Any:
        return tensor[is_real] if len(tensor) == len(is_real) else tensor

    # Lists of objects come back joined into one, and tensors in the structure that they had.
    if isinstance(gathered, list) and len(gathered) == len(is_real) != len(input_data):
        return list(compress(gathered, is_real))
    return utils.recursively_apply(real_rows, gathered)


def _is_padded(plan: Plan, step: int) -> bool:
    """Asks of the last rank, which gets padding first, so that all ranks give one answer."""
    last = plan.batching.plan(plan.layout._replace(rank=plan.layout.replicas - 1), plan.start)
    if not last.has_step(step):
        raise ValueError(
            "without padding, some processes have no batch in this step, so gather_for_metrics "
            "would hang: call shardeck.gather after the loop instead"
        )
    return last.real_rows(step) < len(last.array(step))
