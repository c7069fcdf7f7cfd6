"""The one kind of dataset that a run knows, and each class of that kind."""

from shardeck._sources.sequences import SequenceSource, sequences_in
from shardeck._sources.varlen import (
    BOUNDARY_KEYS,
    MIXED,
    Batch,
    boundaries,
    one_row,
    varlen_batch,
    varlen_item,
)
from shardeck._sources.wrappers import Place, Search
