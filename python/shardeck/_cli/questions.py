"""The command's answers, as data."""

from collections.abc import Iterator
from typing import TypeAlias

from shardeck._base import integer, show, subscript
from shardeck._cli.exclusions import UNKNOWN
from shardeck._cli.limits import check_listable
from shardeck._cli.run import Answer, Run, Step
from shardeck._cli.run_corpora import RunCorpus
from shardeck._cli.search import Piece, pieces
from shardeck._cli.text import Decode
from shardeck._formats import names
from shardeck._orders import Order

Span: TypeAlias = tuple[int, int, int]

# A file with no document index is one document, of any length.
_MOST_TOKENS_SHOWN = 10**5


def steps(
    run: Run,
    wanted: int | range,
    epoch: int | None,
    rank: int | None,
    corpora: list[RunCorpus],
    decode: Decode | None,
) -> Answer:
    """The samples in a step or in several; and with `corpora`, the documents in those."""
    if isinstance(wanted, int):
        facts, rows, laps = run.step(wanted, epoch, rank)
    else:
        facts, rows, laps = _several(run, wanted, epoch, rank)
    rows = [row | _source_facts(run.order, row["index"]) for row in rows]
    if not corpora:
        return facts | {"samples": rows}
    is_marked = any(data.excluded for data in corpora)
    documents = [
        document
        for row, lap in zip(rows, laps, strict=True)
        for document in _documents_in(
            row, lap, corpora, decode, run.position_of(facts | row) if is_marked else None
        )
    ]
    unread = sum(not any(row["index"] in data.indices for data in corpora) for row in rows)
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
    row: Answer, lap: int, corpora: list[RunCorpus], decode: Decode | None, position: int | None
) -> Iterator[Answer]:
    """With the step's `position`, each says whether it was excluded then."""
    place = {key: row[key] for key in ("update", "step", "rank", "batch", "row") if key in row}
    for data in (data for data in corpora if row["index"] in data.indices):
        for number, start, stop in data.sequences.spans(row["index"] - data.indices.start, lap):
            found = {"corpus": data.name, "document": number, "start": start, "stop": stop}
            if position is not None:
                found["excluded"] = data.excluded.at(number, position)
            text = {"text": decode(data.sequences.corpus[number][start:stop])} if decode else {}
            yield place | found | data.origin(number) | text


def sample(
    run: Run, given: tuple[str | None, int], epoch: int | None, epochs: int | None
) -> Answer:
    index = _index_of(run.order, *given)
    searched, facts = run.to_search(epoch, epochs)
    seen = [
        at for piece in pieces(run.order, searched, index) for at in run.sightings(piece, index)
    ]
    return {"index": index, **_source_facts(run.order, index), **facts, "seen": seen}


def _index_of(order: Order, source: str | None, row: int) -> int:
    if source is None:
        return subscript("index", row, order.dataset_size, from_end=False)
    ranges = order.all_sources.ranges() if order.all_sources else {}
    if source not in ranges:
        known = f"its sources are {show(list(ranges))}" if ranges else "it is not a mixture"
        raise ValueError(f"this run has no source {source!r}: {known}")
    rows = ranges[source]
    return rows[subscript(f"source {source!r}'s row", row, len(rows), from_end=False)]


def _source_facts(order: Order, index: int) -> Answer:
    found = order.all_sources and order.all_sources.source_of(index)
    return {"source": found[0], "source_index": found[1]} if found else {}


def document(
    run: Run,
    given: tuple[str | None, int],
    epoch: int | None,
    epochs: int | None,
    corpora: list[RunCorpus],
    decode: Decode | None,
) -> Answer:
    """When each span of a document is read, through any corpus that holds its row of its file."""
    data, number = _document_named(*given, corpora)
    searched, facts = run.to_search(epoch, epochs)
    origin = data.sequences.corpus.origin(number)
    holders = [(each, own) for each in corpora for own in each.documents_from(*origin)]
    seen = [
        ({"corpus": each.name, "document": own} if len(holders) > 1 else {})
        | found
        | (_exclusion(run, each, own, found) if any(each.excluded for each, _ in holders) else {})
        for each, own in holders
        for piece in pieces(run.order, searched, each.indices.start)
        for found in _spans_read(run, piece, each, own)
    ]
    tokens = data.sequences.corpus[number]
    about = {"corpus": data.name, "document": number, **data.origin(number)}
    answer = about | {"tokens": len(tokens), **facts}
    if (packing := data.sequences.packing) and len(tokens) > data.sequences.seq_len:
        answer |= {"seq_len": data.sequences.seq_len, "too_long": packing.too_long}
    if verdicts := [each.excluded.at(own, None) for each, own in holders if each.excluded]:
        answer["excluded"] = True in verdicts or (UNKNOWN in verdicts and UNKNOWN)
    answer["seen"] = sorted(seen, key=lambda row: (row[run.unit], row["lap"], row["start"]))
    if decode is not None:
        is_cut = len(tokens) > _MOST_TOKENS_SHOWN
        answer["text"] = decode(tokens[:_MOST_TOKENS_SHOWN]) + " [...]" * is_cut
    return answer


def _document_named(
    name: str | None, number: int, corpora: list[RunCorpus]
) -> tuple[RunCorpus, int]:
    named = [data for data in corpora if name in (None, data.name)]
    if name and not named and names.has_known_suffix(name):
        row = integer("the row", number)
        for data, document in ((d, own) for d in corpora for own in d.documents_from(name, row)):
            return data, document
        raise ValueError(f"row {row:,} of {name} is in none of the run's corpora that were found")
    if len(named) != 1:
        known = show([data.name for data in corpora])
        raise ValueError(
            f"name the document as CORPUS:NUMBER, where --corpus has given {known}, or as FILE:ROW"
        )
    corpus = named[0].sequences.corpus
    return named[0], subscript("document", number, len(corpus), from_end=False)


def _exclusion(run: Run, data: RunCorpus, number: int, when: Answer) -> Answer:
    excluded = data.excluded.at(number, run.position_of(when))
    if "status" not in when:
        return {"excluded": excluded}
    is_past = when["status"] == "trained" and excluded
    return {"status": "read" if excluded == UNKNOWN else "excluded"} if is_past else {}


def _spans_read(run: Run, piece: Piece, data: RunCorpus, number: int) -> Iterator[Answer]:
    start = data.indices.start
    for lap in piece.laps(start):
        for sequence in (at for held in data.sequences.holding(number, lap) for at in held):
            for when in run.sightings(piece, start + sequence, lap):
                for own, *span in _without_a_last_join(data.sequences.spans(sequence, lap), data):
                    if own == number:
                        place = {"lap": lap, "index": start + sequence}
                        yield when | place | {"start": span[0], "stop": span[1]}


def _without_a_last_join(spans: list[Span], data: RunCorpus) -> list[Span]:
    """A rest's sequence may end in the next piece's first token, which it does not train on."""
    _, start, stop = spans[-1]
    return spans[:-1] if data.sequences.is_rest and start and stop == start + 1 else spans
