"""Laps that are found a chunk at a time are those of each step."""

import pytest
from support.streams import BATCHINGS, SAMPLERS

from shardeck._implicit.host import dealer_of, layout_of


@pytest.mark.parametrize("batching", BATCHINGS)
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_plans_draws_are_its_steps_with_their_laps(sampler, batching):
    batches = BATCHINGS[batching](SAMPLERS[sampler](num_replicas=3, rank=1))
    plan = dealer_of(batches).upcoming(layout_of(batches))
    expected = [
        [plan.batch(step), plan.order.laps(plan.positions(step)).tolist()]
        for step in range(plan.steps)
    ]
    assert expected
    for first in (0, 1, plan.steps):
        assert [[each.tolist() for each in pair] for pair in plan.draws(first)] == expected[first:]
