"""What a corpus holds: its parts, opened in Rust, and the range that splits have left of them."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardeck import _core
from shardeck._base import checks
from shardeck._corpus.arrow import ArrowColumn
from shardeck._corpus.files import Files
from shardeck._corpus.parts import have_index, joint_type

_NO_MARKER = "pass neither, since these files have an index that marks their documents"
_ONE_MARKER = (
    "if it stands once between documents, pass it as eos alone. If it stands twice, either would "
    "make a document of one token: pass neither, or give the documents an index with Corpus.write"
)


class Contents:
    def __init__(self, location: Files | ArrowColumn, eos: Any = None, bos: Any = None) -> None:
        self.location = location
        self.parts = location.parts()
        self.indexed = have_index(self.parts)
        self.dtype = joint_type(self.parts, location.dtype)
        self.eos, self.bos = self._marker("eos", eos), self._marker("bos", bos)
        if self.eos is not None and self.eos == self.bos:
            cure = _NO_MARKER if self.indexed else _ONE_MARKER
            raise ValueError(f"eos and bos are both {self.eos}: {cure}")
        self.core = _core.Corpus(self.parts, self.indexed)
        # In documents or, with no index, in tokens.
        self._range: range | None = None

    def _marker(self, name: str, token: Any) -> int | None:
        highest = min(np.iinfo(self.dtype).max, checks.MAX_SIZE)
        return None if token is None else checks.integer(name, token, 0, highest)

    def __str__(self) -> str:
        return f"{'' if self._range is None else 'a split of '}{self.location}"

    @property
    def units(self) -> int:
        """How many there are of what a split counts."""
        return self.core.documents if self.indexed else self.core.tokens

    def slice(self, start: int, stop: int) -> "Contents":
        part = Contents.__new__(Contents)
        whole = range(self.units) if self._range is None else self._range
        vars(part).update(vars(self), core=self.core.slice(start, stop), _range=whole[start:stop])
        vars(part).pop("fingerprint", None)
        return part

    def document(self, number: int) -> NDArray[Any]:
        part, start, stop = self.core.locate(number)
        return self.parts[part].tokens[start:stop].astype(self.dtype, copy=False)

    def expect_random_reads(self) -> None:
        """Reading ahead of a shuffled document fetches a hundred pages that nobody wants.

        Indexes are left alone: they are small, and every page of them is soon needed.
        """
        for part in self.parts:
            _core.expect_random_reads(part.tokens)
            _core.expect_random_reads(part.loss)

    @cached_property
    def fingerprint(self) -> str:
        return f"{self.core.fingerprint():016x}"

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.location, self.eos, self.bos, self._range, self.fingerprint)


def _reopen(
    location: Files | ArrowColumn, eos: Any, bos: Any, kept: range | None, fingerprint: str
) -> Contents:
    contents = Contents(location, eos, bos)
    if kept is not None and kept.stop <= contents.units:
        contents = contents.slice(kept.start, kept.stop)
    if contents.fingerprint != fingerprint:
        raise ValueError(f"the corpus in {location} has changed since it was first opened")
    return contents
