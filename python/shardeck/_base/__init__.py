"""What every layer uses: argument checks, the state format and plain data."""

from shardeck._base.checks import MAX_SIZE, Indices, integer, show, subscript, warn
from shardeck._base.described import NO_INPUTS, Described, Inputs, kinds_of, not_held
from shardeck._base.draws import Draw, Moved, lap_of, with_lap
from shardeck._base.json_text import MAX_ORDER_LENGTH, from_json, to_json
from shardeck._base.position import Bookmark, Position
from shardeck._base.reads import COUNTED, FileMissing, ReadError, ReadRefused, Ticket
from shardeck._base.settings import refuse_if_ignored
from shardeck._base.shared import is_starting_a_worker, shared_words
from shardeck._base.tables import format_cell, format_table, printable
from shardeck._base.topology import Shard, Topology
