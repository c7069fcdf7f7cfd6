"""What every layer uses: argument checks, the state format and plain data."""

from shardeck._base.checks import (
    MAX_SIZE,
    Indices,
    integer,
    refuse_if_ignored,
    show,
    subscript,
    warn,
)
from shardeck._base.described import Described, Inputs, NoInputs, another_order, kinds_of, not_held
from shardeck._base.json_text import MAX_ORDER_LENGTH, from_json, to_json
from shardeck._base.position import Bookmark, Position, Shard, Topology
from shardeck._base.reads import FileMissing, ReadError, ReadRefused
from shardeck._base.shared import is_starting_a_worker, shared_words
from shardeck._base.tables import format_cell, format_table, printable
