"""How much of a recipe a host can run at once, if it cannot vary its batch size."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardeck._orders import from_position
from shardeck._state import SavedRun
from shardeck._torch.recipe import Stage


def is_of_a_recipe(state: Mapping[str, Any]) -> bool:
    return "order" in state and SavedRun(state).recipe is not None


class SteadyUpdates(NamedTuple):
    """A stage's updates from where a run stands, for as long as their size stays the same."""

    stage: Stage
    updates: range
    #: The sequences in each of those updates.
    size: int
    #: What divides the size of every update that is left in the stage.
    unit: int

    @classmethod
    def of(cls, stage: Stage, state: Mapping[str, Any] | None) -> "SteadyUpdates":
        start = stage.schedule.update_at(state["position"] if state else 0)
        (_, size), *changes = from_position(list(stage.schedule), start)
        later = dict(changes)
        stop = min(later, default=stage.updates.stop)
        return cls(stage, range(start, stop), size, math.gcd(size, *later.values()))

    @property
    def ends_stage(self) -> bool:
        return self.updates.stop == self.stage.updates.stop

    @property
    def end(self) -> str:
        """Why it stops where it does, for a message."""
        return "where the stage ends" if self.ends_stage else "where the batch size changes"

    def rows(self, ranks: int, most: int) -> int:
        """The largest batch, of at most `most` rows, of which `ranks` can make every update."""
        if self.unit % ranks:
            raise ValueError(
                f"the updates of the recipe's stage {self.stage.name!r} cannot be cut into {ranks} "
                "equal batches: make the number of data-parallel ranks, times any pipeline "
                f"microbatches, a divisor of {self.unit}"
            )
        return next(rows for rows in range(most, 0, -1) if self.unit // ranks % rows == 0)
