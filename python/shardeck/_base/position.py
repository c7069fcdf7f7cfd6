"""Where a run stands in its order, and a process among its ranks."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardeck._base.checks import Indices


class Bookmark(NamedTuple):
    """What windowed batches need, beside a position, to resume without recounting the epoch."""

    window: int
    first_batch: int
    end: int  # where `steps_per_epoch` ends this epoch, or 0
    digest: int  # of the window's lengths, which decide what its earlier batches held


class Position(NamedTuple):
    """A position in the order of one epoch."""

    epoch: int
    #: How far into the epoch. Saved state calls it the position.
    offset: int = 0
    finished: bool = False
    bookmark: Bookmark | None = None
    #: What an offset other than 0 counts.
    unit: str = "samples"
    #: In a scheduled run, how many of those belong to an update that is not over.
    into_update: int = 0


class EpochPositions(NamedTuple):
    """Some positions of one epoch."""

    epoch: int
    offsets: Indices

    @staticmethod
    def of(positions: Indices, size: int) -> list["EpochPositions"]:
        """Absolute positions, as those of epochs of `size`."""
        epochs, offsets = np.divmod(positions, size)
        if (epochs == epochs[0]).all():
            return [EpochPositions(int(epochs[0]), offsets)]
        bounds = [0, *(np.flatnonzero(np.diff(epochs)) + 1).tolist(), len(epochs)]
        return [EpochPositions(int(epochs[a]), offsets[a:b]) for a, b in pairwise(bounds)]


class Shard(NamedTuple):
    replicas: int
    rank: int
