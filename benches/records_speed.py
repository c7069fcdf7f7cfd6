"""Epochs timed in turns with the peers, and the figures from a warm disk."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from benches import records_files as files
from benches import records_trials as trials
from benches.harness import Row
from benches.records_files import RECORDS, folder
from benches.records_readers import DECODING_WEBDATASET, PEERS, WEBDATASET, Place, Reader, ours

Figures = dict[Reader, tuple[float, ...]]


def epochs(reader: Reader, path: str, count: int, patience: float, cache: str) -> tuple[float, ...]:
    """The µs a record in each epoch. The first includes the opening.

    One that takes over `patience` seconds is cut off, and judged by the records that it has given.
    """
    times, started = [], time.perf_counter()
    loader = reader.loader(Place(path, cache))
    for _ in range(count):
        records = 0
        for batch in loader:
            records += len(batch["jpg"])
            if time.perf_counter() - started > patience:
                break
        else:
            assert records == RECORDS, f"an epoch had {records} records"
        times.append((time.perf_counter() - started) / records * 1e6)
        started = time.perf_counter()
    return tuple(times)


def in_turns(
    readers: Sequence[Reader],
    measure: Callable[[Reader], tuple[float, ...]],
    turns: int = 3,
    kept: Sequence[Reader] = (),
) -> Figures:
    """Each one's best figures. A peer that is far behind another runs once, unless `kept`."""
    best: Figures = {}
    for _ in range(turns):
        for reader in readers:
            try:
                found = measure(reader)
            except trials.Failed as error:
                if reader not in PEERS:
                    raise
                print(f"{reader.name} did not run: {error}", file=sys.stderr)
                continue
            best[reader] = tuple(map(min, found, best.get(reader, found)))
        lead = min((best[peer][0] for peer in PEERS if peer in best), default=0)
        behind = [peer for peer in PEERS if peer not in best or best[peer][0] > 3 * lead]
        readers = [each for each in readers if each in kept or each not in behind]
    return best


def beside_peers(
    name: str, mine: Sequence[Reader], figures: Figures, at: int, unit: str, faster: float | None
) -> Iterator[Row]:
    """The first of `mine` beside every peer, and the others beside the best."""
    ranked = sorted((figures[peer][at], peer.name) for peer in PEERS if peer in figures)
    for reader in mine:
        for place, (figure, peer) in enumerate(ranked if reader is mine[0] else ranked[:1]):
            target = None if place else faster
            yield Row(f"{name}, {reader.name}", figures[reader][at], figure, unit, peer, target)


def charted(rows: Iterator[Row], label: str) -> Iterator[Row]:
    """For those of `beside_peers`. The chart shows the fastest peer, and the familiar one."""
    for place, row in enumerate(rows):
        yield row._replace(headline=label) if not place or row.peer_name == WEBDATASET.name else row


def _from_disk(scratch: Path, count: int, patience: float, reader: Reader) -> tuple[float, ...]:
    path = str(folder(reader.data, scratch))
    return trials.result(partial(epochs, reader, path, count, patience))


def warm(scratch: Path) -> Iterator[Row]:
    mine = ours()
    mine.append(mine[0]._replace(name="tar, too many to map", data=files.too_many_to_map))
    figures = in_turns([*mine, *PEERS], partial(_from_disk, scratch, 2, 10), kept=[WEBDATASET])
    for at, epoch in enumerate(("the opening and a first epoch", "a second epoch")):
        name = f"Shuffled records from a warm disk, {epoch}"
        rows = beside_peers(name, mine, figures, at, "µs/item", 1.3)
        for row in rows if at else charted(rows, "Records from a warm disk"):
            yield row._replace(faster=20) if row.peer_name == WEBDATASET.name else row


def decoded(scratch: Path) -> Iterator[Row]:
    readers = ours(decoded=True)[0], DECODING_WEBDATASET
    figures = in_turns(readers, partial(_from_disk, scratch, 1, 4))
    times = (figures[reader][0] for reader in readers)
    yield Row("JPEGs from a warm disk, decoded by Pillow", *times, "µs/item", WEBDATASET.name)
