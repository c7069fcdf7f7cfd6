"""The command's answers about a run, as data."""

from argparse import Namespace
from collections.abc import Iterator

from shardeck._base import checks, show
from shardeck._cli import plot
from shardeck._cli.balance import costs_from
from shardeck._cli.orders import Flags, batching_from
from shardeck._cli.output import Answer, decoder
from shardeck._cli.run_corpora import UNKNOWN, RunCorpus, corpora_from
from shardeck._cli.states import read_state
from shardeck._cli.steps import Piece, Step, check_listable, pieces
from shardeck._cli.timelines import Timeline, timeline_of
from shardeck._cli.updates import UpdateTimeline
from shardeck._formats import names
from shardeck._orders import Order
from shardeck._recipes import OpenRecipe, scale_of
from shardeck._state import Data, codec, has_corpora, located

# A file with no document index is one document, of any length.
_MOST_TOKENS_SHOWN = 10**5


def answer(args: Namespace) -> Answer:
    if args.command == "state":
        codec.read(state := read_state(args.path, args.key))
        return state
    args.saved = None if args.state is None else read_state(args.state, args.key)
    batching, saved, data = batching_from(flags := Flags(args))
    questions = {"plan": _plan, "step": _step, "sample": _sample, "document": _document}
    return questions[args.command](timeline_of(batching, saved, flags), data, args)


def _plan(run: Timeline, data: Data, args: Namespace) -> Answer:
    answer = run.plan()
    positions, _ = run.extent()
    if sources := _usage(run.order, positions.stop, data):
        answer["sources"] = sources
    if args.plot is not None:
        plot.draw(run, args.plot)
    return answer


def _usage(order: Order, end: int, data: Data) -> list[Answer]:
    """What the run takes from each source before an absolute position."""
    rows = [use._asdict() for use in order.usage_before(end)]
    lengths: dict[str, set[int]] = {}
    for name, part, _ in located(order, data):
        lengths.setdefault(name, set()).add(part.number("seq_len") if part.is_corpus else 0)
    if all(len(own := lengths.get(row["source"], ())) == 1 and all(own) for row in rows):
        tokens = [row["draws"] * min(lengths[row["source"]]) for row in rows]
        total, has_one_length = max(sum(tokens), 1), len(set().union(*lengths.values())) == 1
        for row, count in zip(rows, tokens, strict=True):
            row |= {"tokens": count, "share_of_tokens": count / total}
            if not has_one_length:  # A mean of such weights is no share of anything.
                del row["weight"]
    return rows


def _job(
    run: Timeline, data: Data, args: Namespace, *, needs_corpora: bool
) -> tuple[list[RunCorpus], Answer]:
    """Finds the corpora, if any flag asks, and tells the run how its steps were balanced."""
    if args.balance or args.costs is not None:
        run.check_can_balance("--balance" if args.balance else "--costs")
    if args.balance and not has_corpora(data):
        raise ValueError("--balance is for a run over Sequences: pass this one's array as --costs")
    is_asked = any((needs_corpora, args.balance, args.recipe, args.corpus, args.corpora))
    has_recipe = args.recipe and has_corpora(data)
    recipe = OpenRecipe(args.recipe, scale_of(args.saved)) if has_recipe else None
    corpora, missing = corpora_from(args, recipe, run.order, data) if is_asked else ([], {})
    if isinstance(run, UpdateTimeline):
        run.costs_in = costs_from(args, recipe, run.order, corpora)
    return corpora, missing


def _step(run: Timeline, data: Data, args: Namespace) -> Answer:
    """The samples in a step or in several; and if a flag asks, the documents in those."""
    corpora, missing = _job(run, data, args, needs_corpora=args.documents or args.tokenizer)
    decode = None if args.tokenizer is None else decoder(args.tokenizer)
    is_one = isinstance(args.step, int)
    facts, rows, laps = run.step(args.step) if is_one else _several(run, args.step)
    rows = [row | _source_facts(run.order, row["index"]) for row in rows]
    if not corpora:
        return facts | {"samples": rows}
    is_marked = any(each.has_exclusions for each in corpora)
    documents: list[Answer] = []
    for row, lap in zip(rows, laps, strict=True):
        position = run.position_of(facts | row) if is_marked else None
        place = {key: row[key] for key in ("update", "step", "rank", "batch", "row") if key in row}
        for each in (each for each in corpora if row["index"] in each.indices):
            documents += [place | span for span in each.spans(row["index"], lap, position, decode)]
    if unread := sum(not any(row["index"] in each.indices for each in corpora) for row in rows):
        facts["samples_with_no_corpus"] = unread
    return facts | {"samples": rows, "documents": documents} | missing


def _several(run: Timeline, wanted: range) -> Step:
    # The last one first, so that a range that goes too far is refused at once.
    last = run.step(wanted[-1])
    check_listable((wanted.stop - wanted.start) * max(len(last.rows), 1), "rows in that range")
    found = [*map(run.step, wanted[:-1]), last]
    ends = {f"first_{run.unit}": found[0].when[run.unit], f"last_{run.unit}": last.when[run.unit]}
    rows = [{key: s.when[key] for key in run.in_rows} | row for s in found for row in s.rows]
    return Step(ends, rows, [lap for each in found for lap in each.laps])


def _sample(run: Timeline, data: Data, args: Namespace) -> Answer:
    if args.tokenizer is not None:
        raise ValueError("--tokenizer does not apply: ask `step` or `document` for the text")
    index, _ = _index_of(run.order, *args.index), _job(run, data, args, needs_corpora=False)
    searched, facts = run.extent()
    seen = [at for part in pieces(run.order, searched, index) for at in run.sightings(part, index)]
    return {"index": index, **_source_facts(run.order, index), **facts, "seen": seen}


def _index_of(order: Order, source: str | None, row: int) -> int:
    if source is None:
        return checks.subscript("index", row, order.dataset_size, from_end=False)
    ranges = order.all_sources.ranges() if order.all_sources else {}
    if source not in ranges:
        known = f"its sources are {show(list(ranges))}" if ranges else "it is not a mixture"
        raise ValueError(f"this run has no source {source!r}: {known}")
    rows = ranges[source]
    return rows[checks.subscript(f"source {source!r}'s row", row, len(rows), from_end=False)]


def _source_facts(order: Order, index: int) -> Answer:
    found = order.all_sources and order.all_sources.source_of(index)
    return {"source": found[0], "source_index": found[1]} if found else {}


def _document(run: Timeline, data: Data, args: Namespace) -> Answer:
    """When each span of a document is read, through any corpus that holds its row of its file."""
    corpora, missing = _job(run, data, args, needs_corpora=True)
    decode = None if args.tokenizer is None else decoder(args.tokenizer)
    named, number = _document_named(corpora, *args.document)
    searched, facts = run.extent()
    origin = named.sequences.corpus.origin(number)
    holders = [(each, own) for each in corpora for own in each.documents_from(*origin)]
    verdicts = [each.is_excluded(own, None) for each, own in holders if each.has_exclusions]
    seen = [
        ({"corpus": each.name, "document": own} if len(holders) > 1 else {})
        | found
        | (_exclusion(run, each, own, found) if verdicts else {})
        for each, own in holders
        for piece in pieces(run.order, searched, each.indices.start)
        for found in _spans_read(run, piece, each, own)
    ]
    tokens = named.sequences.corpus[number]
    about = {"corpus": named.name, "document": number, **named.origin(number)}
    answer = about | {"tokens": len(tokens), **facts}
    if (packing := named.sequences.packing) and len(tokens) > named.sequences.seq_len:
        answer |= {"seq_len": named.sequences.seq_len, "too_long": packing.too_long}
    if verdicts:
        answer["excluded"] = True in verdicts or (UNKNOWN in verdicts and UNKNOWN)
    answer["seen"] = sorted(seen, key=lambda row: (row[run.unit], row["lap"], row["start"]))
    if decode is not None:
        is_cut = len(tokens) > _MOST_TOKENS_SHOWN
        answer["text"] = decode(tokens[:_MOST_TOKENS_SHOWN]) + " [...]" * is_cut
    return answer | missing


def _document_named(corpora: list[RunCorpus], name: str | None, row: int) -> tuple[RunCorpus, int]:
    named = [data for data in corpora if name in (None, data.name)]
    if name and not named and names.known_suffix(name):
        row = checks.integer("the row", row)
        for data in corpora:
            if documents := data.documents_from(name, row):
                return data, documents[0]
        raise ValueError(f"row {row:,} of {name} is in none of the run's corpora that were found")
    if len(named) != 1:
        known = show([data.name for data in corpora])
        raise ValueError(
            f"name the document as CORPUS:NUMBER, where the corpora are {known}, or as FILE:ROW"
        )
    count = len(named[0].sequences.corpus)
    return named[0], checks.subscript("document", row, count, from_end=False)


def _exclusion(run: Timeline, data: RunCorpus, number: int, when: Answer) -> Answer:
    excluded = data.is_excluded(number, run.position_of(when))
    if "status" not in when:
        return {"excluded": excluded}
    is_past = when["status"] == "trained" and excluded
    return {"status": "read" if excluded == UNKNOWN else "excluded"} if is_past else {}


def _spans_read(run: Timeline, piece: Piece, data: RunCorpus, number: int) -> Iterator[Answer]:
    for lap in piece.laps(data.indices.start):
        for sequence in (at for held in data.sequences.holding(number, lap) for at in held):
            index = data.indices.start + sequence
            for when in run.sightings(piece, index, lap):
                for own, start, stop in data.trained_spans(sequence, lap):
                    if own == number:
                        own_lap = data.lap_of_corpus(sequence, lap)
                        yield when | {"lap": own_lap, "index": index, "start": start, "stop": stop}
