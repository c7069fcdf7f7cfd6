"""A run's corpora: which indices are whose, and which documents those hold."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from shardeck._corpus.contents import Contents
from shardeck._corpus.corpus import corpus_of
from shardeck._corpus.cutting import Cutting
from shardeck._corpus.overlap import part_at
from shardeck._corpus.packing import Packing
from shardeck._orders import Order
from shardeck._state import WHOLE, Data, Description, label, located


class DocumentSpan(NamedTuple):
    """Tokens `start` to `stop` of a source's document, which is the row `row` of a file."""

    source: str | int | None
    document: int
    start: int
    stop: int
    file: str
    row: int


def indices_of(order: Order, source: str, parts: list[Description]) -> list[range]:
    """Those of each corpus in a source."""
    if not (found := [indices for _, _, indices in located(order, {source: parts})]):
        raise ValueError(
            f"a wrapper or other data stood between {label(source)} and its Sequences, so its "
            "documents cannot be told"
        )
    return found


def rebuilt(candidates: Iterable[Contents | None], part: Description) -> Cutting | None:
    """The sequences that a state describes, over the first of these that is their corpus."""
    for contents in candidates:
        if contents is not None and contents.fingerprint == part.get("fingerprint"):
            return Cutting(
                corpus_of(contents),
                *(part.number("seq_len"), part.get("seed", 0), part.get("shuffle", True)),
                packing=Packing.checked(part.get("packing"), part.get("too_long")),
                stages=part.stages(),
                repeats_rest="rest" not in part,
            )
    return None


def documents_in(
    draws: Iterable[tuple[int, int]], order: Order, data: Data, known: Iterable[object]
) -> Iterator[DocumentSpan]:
    """`data` describes all of the run's corpora, and `known` are those that it still reads."""
    own = [each for each in known if isinstance(each, Cutting)]
    opened: dict[str, list[tuple[range, Cutting]]] = {}
    sources = order.all_sources
    for index, lap in draws:
        name = sources.source_of(index)[0] if sources else WHOLE
        if name in data and name not in opened:
            pairs = zip(indices_of(order, name, data[name]), data[name], strict=True)
            opened[name] = [(at, _sequences(own, name, p)) for at, p in pairs if p.is_corpus]
        source = None if sources is None else name if sources.names else int(name)
        for indices, each in opened.get(name, ()):
            for span in each.spans(index - indices.start, lap) if index in indices else ():
                yield DocumentSpan(source, *span, *each.corpus.origin(span[0]))


def _sequences(own: list[Cutting], name: str, part: Description) -> Cutting:
    for each in (each for each in own if part.is_same(each.description)):
        return each
    starts = (part_at(each.contents, 0, *part.counts()) for each in own)
    if found := rebuilt(starts, part):
        return found
    raise ValueError(
        f"that update read {label(name)}, whose corpus this run no longer has: ask the shardeck "
        "command, with --state, and --recipe or --corpora"
    )
