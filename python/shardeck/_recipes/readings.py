"""How far a source has come in its laps, by counts alone, so that a run is planned at once."""

from typing import NamedTuple

from shardeck import _core
from shardeck._base import checks
from shardeck._orders import History, Rest
from shardeck._recipes.sources import OpenSource
from shardeck._state import Description, rest_of, stages_of_the_lap


class Reading(NamedTuple):
    """How far a source has come since it was last cut. With no rest, `rest` has no rows."""

    seq_len: int
    counts: tuple[int, int]
    rest: Rest
    draws: int = 0
    #: The length into which earlier stages have cut the rest.
    pieces: int = 0

    @property
    def laps(self) -> float:
        return self.rest.laps_after(self.draws)

    @property
    def is_inside_a_lap(self) -> bool:
        return bool((self.draws - self.rest.rows) % self.rest.lap_rows)


def cut_for(source: OpenSource, seq_len: int, reading: Reading | None) -> Reading:
    """The same one, unless the length or the files have changed."""
    counts = len(source.train), source.train.num_tokens
    if reading and (reading.seq_len, reading.counts) == (seq_len, counts):
        return reading
    rows = laps = pieces = 0
    if reading:
        if source.packing and reading.seq_len == seq_len and reading.is_inside_a_lap:
            raise source.origin.refusal(
                (*source.key, "path"),
                "has gained files, but the saved run is in the middle of a lap over its packed "
                "rows: name only the old files, and make the new ones a source of their own",
            )
        beyond = reading.draws - reading.rest.rows
        begun = max(-(-beyond // reading.rest.lap_rows), 0)
        laps, unread = reading.rest.laps + begun, begun * reading.rest.lap_rows - beyond
        if laps and not source.packing:
            tokens = unread * reading.seq_len + counts[1] - reading.counts[1]
            rows = _core.Sequences.count_in(tokens, seq_len)
            pieces = min(reading.seq_len, reading.pieces if beyond < 0 else reading.seq_len)
    return Reading(seq_len, counts, Rest(0, 0, rows, source.lap(seq_len).rows, laps), 0, pieces)


def from_description(part: Description, first_lap: int, draws: int) -> Reading:
    rest = rest_of(part, 0) or Rest(0, 0, 0, part.size(), checks.integer("a first lap", first_lap))
    pieces = min(
        (Description(each).number("seq_len") for each in stages_of_the_lap(part.stages())),
        default=0,
    )
    return Reading(part.number("seq_len"), part.counts(), rest, draws, pieces)


def draws_before(history: History, seed: int, position: int) -> dict[str, int]:
    counts = _core.Mixture(history.sizes, history.schedule, seed % 2**64).draws_before(position)
    return dict(zip(history.names or (), counts, strict=True))
