"""A run's steps, counted in either of two ways."""

from shardeck._base import Position
from shardeck._cli.epochs import EpochTimeline
from shardeck._cli.orders import Flags
from shardeck._cli.updates import UpdateTimeline
from shardeck._plans import Batching, Scheduled

Timeline = EpochTimeline | UpdateTimeline


def timeline_of(batching: Batching, saved: Position | None, flags: Flags) -> Timeline:
    if isinstance(batching, Scheduled) and saved is not None:
        return UpdateTimeline(batching, saved, flags)
    return EpochTimeline(batching, saved, flags)
