"""Each kind of order: its parameters, their checks, and their form in saved state."""

from shardeck._orders.base import Order, Rest, inner_description, innermost, order_from
from shardeck._orders.blend import Blend, SourceUse
from shardeck._orders.mixture import REMIX_HINT, Mixture, UnshuffledMixture
from shardeck._orders.permutation import Permutation
from shardeck._orders.plain import Blocks, Shuffle, Weighted
from shardeck._orders.repeated import Repeated
from shardeck._orders.schedule import (
    History,
    from_position,
    read_description,
    splice,
    without_repeats,
)
from shardeck._orders.sources import Sources, label, labelled
