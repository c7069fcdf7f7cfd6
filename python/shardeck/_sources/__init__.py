"""The one kind of dataset that a run knows, and each class of that kind."""

from shardeck._sources.adapter import items_at, judge_guesses, refuse_part, source_of, start_reads
from shardeck._sources.concatenation import Concatenation
from shardeck._sources.draws import Draw, Draws, with_lap
from shardeck._sources.mapped import Mapped
from shardeck._sources.records import RecordSource, checked_fields
from shardeck._sources.seeding import keeping_generators, with_seeds
from shardeck._sources.sequences import SequenceSource, sequences_in
from shardeck._sources.source import Child, Source, Ticket
from shardeck._sources.tensors import source_to_stack
from shardeck._sources.varlen import BOUNDARY_KEYS, Batch, boundaries, one_row
from shardeck._sources.watching import EXPECTED, Expected, was_moved, watch
