"""Each kind of order: its parameters, their checks, and their form in saved state."""

from shardeck._orders.base import (
    EpochPositions,
    Order,
    digest,
    in_epochs,
    inner_description,
    order_from,
)
from shardeck._orders.blend import Blend, SourceUse
from shardeck._orders.blocks import Blocks
from shardeck._orders.history import read_description
from shardeck._orders.mixture import REMIX_HINT, Mixture
from shardeck._orders.permutation import Permutation
from shardeck._orders.repeated import Repeated
from shardeck._orders.rests import Rest
from shardeck._orders.shuffle import Shuffle
from shardeck._orders.source_names import label, labelled
from shardeck._orders.sources import Sources
from shardeck._orders.unshuffled import UnshuffledMixture
from shardeck._orders.weighted import Weighted
