"""How documents are packed into rows: the options, and the pass over the lengths."""

from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardeck import _core
from shardeck._base import checks, show
from shardeck._corpus.contents import Contents

Kind: TypeAlias = Literal["best_fit", "whole"]
TooLong: TypeAlias = Literal["raise", "split", "truncate", "drop"]
Lengths: TypeAlias = NDArray[np.uint32]

# What each packing can do with a document that is too long. The first is its default.
_TOO_LONG: dict[str, tuple[TooLong, ...]] = {
    "best_fit": ("split",),
    "whole": ("raise", "split", "truncate", "drop"),
}
#: The most documents that whole packing takes, and the most tokens in each.
MOST = 2**32 - 1
_DOCUMENTS_AT_ONCE = 1 << 20


class Packing(NamedTuple):
    kind: Kind
    too_long: TooLong
    pad_token: int = 0

    @classmethod
    def checked(cls, kind: Any, too_long: Any, pad_token: Any = 0) -> "Packing | None":
        pad_token = checks.integer("pad_token", pad_token)
        if kind is None:
            if too_long is not None:
                raise ValueError(
                    f"too_long={show(too_long)} would have no effect without packing: pass "
                    'packing="whole" too'
                )
            return None
        if not isinstance(kind, str) or kind not in _TOO_LONG:
            raise ValueError(f'packing must be None, "best_fit" or "whole", got {show(kind)}')
        allowed: Any = _TOO_LONG[kind]
        if too_long is not None and not (isinstance(too_long, str) and too_long in allowed):
            why = '. Only packing="whole" knows the lengths ahead' * (kind == "best_fit")
            raise ValueError(
                f"too_long must be one of {allowed} for packing={kind!r}, got {show(too_long)}{why}"
            )
        return cls._make((kind, too_long or allowed[0], pad_token))

    def check_fits(self, contents: Contents, seq_len: int) -> None:
        if not contents.indexed:
            raise ValueError(
                f"packing={self.kind!r} needs a document index, and there is none in {contents}: "
                "leave packing out, or give the documents an index with `shardeck index`"
            )
        if not contents.core.tokens:
            raise ValueError(f"there are no tokens to pack in {contents}")
        checks.integer("seq_len, with packing,", seq_len, 1, _core.MAX_PACKED_LEN)
        if self.kind == "whole" and contents.core.documents > MOST:
            raise ValueError(
                f'packing="whole" takes at most {MOST:,} documents, and there are '
                f'{contents.core.documents:,} in {contents}: use packing="best_fit"'
            )


def all_lengths(contents: Contents) -> Lengths:
    lengths = np.empty(contents.core.documents, np.uint32)
    for first in range(0, len(lengths), _DOCUMENTS_AT_ONCE):
        some = np.empty(min(len(lengths) - first, _DOCUMENTS_AT_ONCE), np.uint64)
        contents.core.lengths_from(first, some)
        if some.max() > MOST:
            raise ValueError(
                f'{_named(contents, first + int(some.argmax()))}, but packing="whole" takes at '
                f'most {MOST:,}: use packing="best_fit"'
            )
        lengths[first : first + len(some)] = some
    return lengths


def report_too_long(
    contents: Contents, lengths: Lengths, seq_len: int, too_long: TooLong
) -> tuple[int, str | None]:
    """Raises if `too_long` says so or if nothing is left. Otherwise it counts the lost tokens."""
    if too_long == "split" or not (count := int(np.count_nonzero(is_long := lengths > seq_len))):
        return 0, None
    first = _named(contents, int(is_long.argmax()))
    which = f"{count:,} of {len(lengths):,} documents that are longer than seq_len={seq_len:,}"
    if too_long == "raise":
        raise ValueError(
            f"{first}, so it cannot be packed whole. There are {which}, and the longest has "
            f'{lengths.max():,} tokens: use a greater seq_len, or pass too_long="split", '
            '"truncate" or "drop"'
        )
    lost = int(lengths.sum(dtype=np.uint64, where=is_long))
    lost -= count * seq_len * (too_long == "truncate")
    if lost == (total := contents.core.tokens):
        raise ValueError(f'too_long="drop" leaves no tokens, since it drops {which}')
    return lost, (
        f'too_long="{too_long}" {too_long}s {which}, so {lost:,} of {total:,} tokens '
        f"({lost / total:.1%}) are never read. For example, {first}"
    )


def _named(contents: Contents, document: int) -> str:
    part, start, stop = contents.core.locate(document)
    return f"document {document:,}, in {contents.parts[part].name}, has {stop - start:,} tokens"
