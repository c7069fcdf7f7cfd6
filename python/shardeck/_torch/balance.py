"""The costs that a user's `balance` stands for."""

from typing import Any

import numpy as np

from shardeck._base import show
from shardeck._corpus import AttentionCosts, why_not_balanced
from shardeck._plans import Costs, GivenCosts
from shardeck._run import Run
from shardeck._sources import SequenceSource


def costs_of(run: Run, balance: Any) -> Costs | None:
    if balance is False or balance is np.False_:
        return None
    parts = [
        (at, each) for at, each in run.data.unwrapped(run.order) if isinstance(each, SequenceSource)
    ]
    if balance is True or balance is np.True_:
        return _attention_costs([each for _, each in parts], run.order.dataset_size)
    if not hasattr(balance, "__len__") or isinstance(balance, str):
        raise TypeError(f"balance must be True, False or each sample's cost, got {show(balance)}")
    costs = GivenCosts("balance", balance, run.order)
    if any(each.varies_by_lap and costs.varies_in(at) for at, each in parts):
        raise ValueError(
            "balance gives each row of Sequences a cost, but a row has other documents in each "
            "lap: pass balance=True"
        )
    return costs


def _attention_costs(parts: list[SequenceSource], size: int) -> Costs:
    if sum(map(len, parts)) != size:
        raise ValueError(
            "balance=True needs a sampler that was built on shardeck.Sequences themselves, and not "
            "on their length, a Subset or a wrapper, which may change the indices: use map in a "
            "wrapper's place. For other data, pass each sample's cost"
        )
    for part in parts:
        if reason := why_not_balanced(part.contents, part.isolation):
            raise ValueError(f"balance=True cannot apply, since {part.contents} {reason}")
    return AttentionCosts(parts)
