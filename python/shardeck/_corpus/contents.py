"""What a corpus holds: an opening, and the range that splits have left of it."""

from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardeck._base import checks
from shardeck._corpus.parts import Opening

#: Where a split's documents start and stop among all the parts' documents, and then its tokens.
Bounds: TypeAlias = tuple[int, int, int, int]

_NO_MARKER = "pass neither, since these files have an index that marks their documents"
_ONE_MARKER = (
    "if it stands once between documents, pass it as eos alone. If it stands twice, either would "
    "make a document of one token: pass neither, or give the documents an index with Corpus.write"
)


class Contents:
    def __init__(self, opening: Opening, eos: Any = None, bos: Any = None) -> None:
        self.opening, self.parts, self.core = opening, opening.parts, opening.core
        self.indexed, self.dtype = opening.indexed, opening.dtype
        self.eos, self.bos = self._marker("eos", eos), self._marker("bos", bos)
        if self.eos is not None and self.eos == self.bos:
            cure = _NO_MARKER if self.indexed else _ONE_MARKER
            raise ValueError(f"eos and bos are both {self.eos}: {cure}")

    def _marker(self, name: str, token: Any) -> int | None:
        highest = min(np.iinfo(self.dtype).max, checks.MAX_SIZE)
        return None if token is None else checks.integer(name, token, 0, highest)

    def __str__(self) -> str:
        return f"{'a split of ' * self.is_split}{self.opening}"

    @property
    def is_split(self) -> bool:
        return self.core.bounds != self.opening.core.bounds

    @property
    def units(self) -> int:
        """How many there are of what a split counts."""
        return self.core.documents if self.indexed else self.core.tokens

    def slice(self, start: int, stop: int) -> "Contents":
        part = Contents.__new__(Contents)
        vars(part).update(vars(self), core=self.core.slice(start, stop))
        vars(part).pop("fingerprint", None)
        return part

    def document(self, number: int) -> NDArray[Any]:
        return self.tokens(*self.core.locate(number)).astype(self.dtype, copy=False)

    def tokens(self, part: int, start: int, stop: int) -> NDArray[Any]:
        """In the part's own type."""
        return self.core.read(part, start, stop).view(self.parts.dtypes[part])

    @cached_property
    def fingerprint(self) -> str:
        return f"{self.core.fingerprint():016x}"

    def __reduce__(self) -> tuple[Any, ...]:
        return restored, (self.opening, self.eos, self.bos, self.core.bounds, self.fingerprint)


def restored(opening: Opening, eos: Any, bos: Any, bounds: Bounds, fingerprint: str) -> Contents:
    """From a pickle or a manifest. Files are not read: each is checked at its first use."""
    contents = Contents(opening, eos, bos)
    changed = ValueError(f"the corpus in {opening} has changed since it was first opened")
    try:
        contents.core = contents.core.with_bounds(bounds)
    except ValueError:
        raise changed from None
    if opening.is_in_memory and contents.fingerprint != fingerprint:
        raise changed
    vars(contents)["fingerprint"] = fingerprint
    return contents
