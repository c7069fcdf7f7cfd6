"""What every layer uses: argument checks, the state format and plain data."""

from shardeck._base.checks import MAX_SIZE, Indices, show
from shardeck._base.copies import changed, is_starting_a_worker, shared_words, without_caches
from shardeck._base.described import Described, Inputs, another_order, digest, kinds_of, not_held
from shardeck._base.json_text import MAX_ORDER_LENGTH, from_json, to_json
from shardeck._base.position import Bookmark, EpochPositions, Position, Shard
from shardeck._base.reads import FileMissing, ReadError, ReadRefused
from shardeck._base.tables import format_cell, format_table, printable
