"""The inspector's answers, as data."""

from collections.abc import Iterator

from shardeck._base.checks import show, subscript
from shardeck._inspector.run import Answer, Run, Step, check_listable
from shardeck._inspector.shelves import Shelf
from shardeck._inspector.sources import index_of, source_facts
from shardeck._inspector.text import Decode

# A file with no document index is one document, of any length.
_MOST_TOKENS_SHOWN = 10**5


def steps(
    run: Run,
    wanted: int | range,
    epoch: int | None,
    rank: int | None,
    shelves: list[Shelf],
    decode: Decode | None,
) -> Answer:
    """The samples in a step or in several; and with `shelves`, the documents in those."""
    if isinstance(wanted, int):
        facts, rows, laps = run.step(wanted, epoch, rank)
    else:
        facts, rows, laps = _several(run, wanted, epoch, rank)
    rows = [row | source_facts(run.samples, row["index"]) for row in rows]
    if not shelves:
        return facts | {"samples": rows}
    documents = [
        document
        for row, lap in zip(rows, laps, strict=True)
        for document in _documents_in(row, lap, shelves, decode)
    ]
    unread = sum(not any(row["index"] in shelf.indices for shelf in shelves) for row in rows)
    facts |= {"samples_with_no_corpus": unread} if unread else {}
    return facts | {"samples": rows, "documents": documents}


def _several(run: Run, wanted: range, epoch: int | None, rank: int | None) -> Step:
    # The last one first, so that a range that goes too far is refused at once.
    last = run.step(wanted[-1], epoch, rank)
    check_listable((wanted.stop - wanted.start) * max(len(last.rows), 1), "rows in that range")
    found = [*(run.step(step, epoch, rank) for step in wanted[:-1]), last]
    ends = {f"first_{run.unit}": found[0].when[run.unit], f"last_{run.unit}": last.when[run.unit]}
    rows = [{key: s.when[key] for key in run.in_rows} | row for s in found for row in s.rows]
    return Step(ends, rows, [lap for step in found for lap in step.laps])


def _documents_in(
    row: Answer, lap: int, shelves: list[Shelf], decode: Decode | None
) -> Iterator[Answer]:
    place = {key: row[key] for key in ("update", "step", "rank", "batch", "row") if key in row}
    for shelf in (shelf for shelf in shelves if row["index"] in shelf.indices):
        for number, start, stop in shelf.tape.spans(row["index"] - shelf.indices.start, lap):
            found = {"corpus": shelf.name, "document": number, "start": start, "stop": stop}
            text = {"text": decode(shelf.tape.corpus[number][start:stop])} if decode else {}
            yield place | found | {"file": shelf.file_of(number)} | text


def sample(
    run: Run, given: tuple[str | None, int], epoch: int | None, epochs: int | None
) -> Answer:
    index = index_of(run.samples, *given)
    searched, facts = run.to_search(epoch, epochs)
    seen = [sighting for epoch in searched for sighting in run.sightings(epoch, index)]
    return {"index": index, **source_facts(run.samples, index), **facts, "seen": seen}


def document(
    run: Run,
    given: tuple[str | None, int],
    epoch: int | None,
    epochs: int | None,
    shelves: list[Shelf],
    decode: Decode | None,
) -> Answer:
    """When each span of a document is read."""
    shelf = _shelf_named(given[0], shelves)
    number = subscript("document", given[1], len(shelf.tape.corpus), from_end=False)
    searched, facts = run.to_search(epoch, epochs)
    seen = [found for epoch in searched for found in _spans_read(run, epoch, shelf, number)]
    tokens = shelf.tape.corpus[number]
    about = {"corpus": shelf.name, "document": number, "file": shelf.file_of(number)}
    answer = about | {"tokens": len(tokens), **facts}
    answer["seen"] = sorted(seen, key=lambda row: (row[run.unit], row["lap"], row["start"]))
    if decode is not None:
        is_cut = len(tokens) > _MOST_TOKENS_SHOWN
        answer["text"] = decode(tokens[:_MOST_TOKENS_SHOWN]) + " [...]" * is_cut
    return answer


def _shelf_named(name: str | None, shelves: list[Shelf]) -> Shelf:
    named = [shelf for shelf in shelves if name in (None, shelf.name)]
    if len(named) != 1:
        names = show([shelf.name for shelf in shelves])
        raise ValueError(f"name the document as CORPUS:NUMBER, where --corpus has given {names}")
    return named[0]


def _spans_read(run: Run, epoch: int, shelf: Shelf, number: int) -> Iterator[Answer]:
    order, start = run.samples, shelf.indices.start
    first, last = (order.lap_at(start, at * order.size) for at in (epoch, epoch + 1))
    check_listable(last - first, "laps to search in an epoch")
    for lap in range(first, last + 1):
        for sequence in (at for held in shelf.tape.holding(number, lap) for at in held):
            for when in run.sightings(epoch, start + sequence, lap):
                for own, *span in shelf.tape.spans(sequence, lap):
                    if own == number:
                        place = {"lap": lap, "index": start + sequence}
                        yield when | place | {"start": span[0], "stop": span[1]}
