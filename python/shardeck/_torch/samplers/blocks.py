"""The sampler for data stored in files or row groups."""

from typing import Any

from numpy.typing import ArrayLike

from shardeck._base import checks
from shardeck._orders import Blocks
from shardeck._torch.samplers.base import Sampler
from shardeck._torch.topology import Topology


class BlockShuffleSampler(Sampler):
    """Shuffles blocks, then samples within a few blocks at a time, so that reads stay local.

    Args:
        block_sizes: The samples in each block, in dataset order. Blocks may be empty.
        open_blocks: How many blocks a lane mixes at a time.
        lanes: Independent streams that take turns in the order. When the number of ranks divides
            it, each lane has one reader, and so has nearly every block.

    The other arguments are `DistributedSampler`'s.
    """

    def __init__(
        self,
        block_sizes: ArrayLike,
        *,
        open_blocks: int = 16,
        lanes: int = 1,
        num_replicas: int | None = None,
        rank: int | None = None,
        seed: int = checks.DEFAULT_SEED,
        drop_last: bool = False,
        pad: bool = True,
        group: Any = None,
    ) -> None:
        order = Blocks(block_sizes, open_blocks, lanes, seed)
        super().__init__(order, Topology(num_replicas, rank, group), drop_last, pad)
