"""What a corpus holds: an opening, and what splits and selections have left of it."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shardeck._base import checks
from shardeck._corpus.selection import InMemory, Selection, digest_of, origins_of, select
from shardeck._formats import Opening

#: Where some documents start and stop, and then their tokens.
Bounds: TypeAlias = tuple[int, int, int, int]

# A mask is refused if so many of its first tokens hold no target.
_SEARCHED_TOKENS, _TOKENS_AT_ONCE = 1 << 22, 1 << 16
_NO_MARKER = "pass neither, since these files have an index that marks their documents"
_ONE_MARKER = (
    "if it stands once between documents, pass it as eos alone. If it stands twice, either would "
    "make a document of one token: pass neither, or give the documents an index with Corpus.write"
)


class Contents:
    """The parts are narrowed to their windows, then selected from, and then cut to the bounds."""

    windows: list[Bounds] | None = None
    selection: Selection | None = None

    def __init__(self, opening: Opening, eos: Any = None, bos: Any = None) -> None:
        self.opening, self.parts, self.core = opening, opening.parts, opening.core
        self.indexed, self.dtype = opening.indexed, opening.dtype
        self._uncut = self.core.bounds
        #: Its selection's digest, once that is known. All the splits of a selection share it.
        self._digests: list[str | None] = []
        self.eos, self.bos = self._marker("eos", eos), self._marker("bos", bos)
        if self.eos is not None and self.eos == self.bos:
            cure = _NO_MARKER if self.indexed else _ONE_MARKER
            raise ValueError(f"eos and bos are both {self.eos}: {cure}")

    def _marker(self, name: str, token: Any) -> int | None:
        highest = min(np.iinfo(self.dtype).max, checks.MAX_SIZE)
        return None if token is None else checks.integer(name, token, 0, highest)

    def __str__(self) -> str:
        selected = "a selection from " * bool(self.selection)
        return f"{'a split of ' * self.is_split}{selected}{self.opening}"

    @property
    def is_split(self) -> bool:
        return self.core.bounds != self._uncut or bool(self.windows and not self.selection)

    @property
    def ends_early(self) -> bool:
        """Whether a split of the whole has cut off its end."""
        return self.core.bounds[3] < self._uncut[3]

    @property
    def units(self) -> int:
        """How many there are of what a split counts."""
        return self.core.documents if self.indexed else self.core.tokens

    def _with(self, **changes: Any) -> "Contents":
        changed = Contents.__new__(Contents)
        vars(changed).update(vars(self), **changes)
        vars(changed).pop("fingerprint", None)
        return changed

    def slice(self, start: int, stop: int) -> "Contents":
        return self._with(core=self.core.slice(start, stop))

    def viewing(self, windows: list[Bounds] | None, selection: Selection | None) -> "Contents":
        """Another view of the same opening. It reads nothing."""
        core = self.opening.core if windows is None else self.opening.core.with_windows(windows)
        core = core if selection is None else selection.over(core)
        view = {"windows": windows, "selection": selection, "_uncut": core.bounds}
        return self._with(core=core, _digests=[], **view)

    def narrowed(self, ranges: list[tuple[int, int]]) -> "Contents":
        """A range of each file's units."""
        return self.viewing(self.core.narrowed(ranges), None)

    def select(self, documents: Any) -> "Contents":
        if not self.indexed:
            raise ValueError(
                f"select needs a document index, and there is none in {self}: open only the files "
                "that you want, or give the documents an index with Corpus.write"
            )
        # The windows keep what a split has held out, which the table alone would forget.
        is_cut = not self.selection and self.core.bounds != self._uncut
        whole = self.viewing(self.core.windows(), None) if is_cut else self
        return whole.viewing(whole.windows, select(whole.core, documents))

    def table(self) -> InMemory:
        """The rows of a selection's own documents, without those that a split has cut off."""
        if isinstance(self.selection, InMemory) and self.core.bounds == self._uncut:
            return self.selection
        return select(self.core, np.ones(self.core.documents, bool))

    def stretches(self) -> list[tuple[int, int, int]]:
        """Each part that it has tokens of, and which. A selection gives what it chooses from."""
        windows = enumerate(self.core.windows())
        return [(at, start, stop) for at, (_, _, start, stop) in windows if start < stop]

    def origin(self, document: int) -> tuple[str, int]:
        part, row = self.core.origin(document)
        if self.opening.is_in_memory:
            return str(self.opening), row + int(self.opening.firsts[part])
        return self.parts.paths[part], row

    def documents_at(self, origins: NDArray[np.int64]) -> NDArray[np.int64]:
        """Its own numbers for some of all the files' documents. Both ascend."""
        if self.selection and len(origins):
            found, first = [origins[:0]], 0
            for own in origins_of(self.core):
                nearest = origins[np.minimum(np.searchsorted(origins, own), len(origins) - 1)]
                found.append(first + np.flatnonzero(nearest == own))
                first += len(own)
            return np.concatenate(found)
        starts, stops = np.array(self.core.windows(), np.int64).T[:2]
        return in_windows(origins, self.opening.firsts, starts, stops)

    def document(self, number: int) -> NDArray[Any]:
        return self.tokens(*self.core.locate(number)).astype(self.dtype, copy=False)

    def tokens(self, part: int, start: int, stop: int) -> NDArray[Any]:
        """In the part's own type."""
        return self.core.read(part, start, stop).view(self.parts.dtypes[part])

    @cached_property
    def fingerprint(self) -> str:
        return f"{self.core.fingerprint():016x}"

    @property
    def digest(self) -> str | None:
        """What tells its selection from any other. An earlier release's manifest has none."""
        if self.selection and not self._digests:
            self._digests.append(digest_of(self.core.with_bounds(self._uncut)))
        return self._digests[0] if self.selection else None

    def own_digest(self) -> str:
        return digest_of(self.core)

    def __reduce__(self) -> tuple[Any, ...]:
        view = self.core.bounds, self.fingerprint, self.windows, self.selection, self.digest
        return restored, (self.opening, self.eos, self.bos, *view)


def restored(
    opening: Opening,
    eos: Any,
    bos: Any,
    bounds: Bounds,
    fingerprint: str,
    windows: list[Bounds] | None = None,
    selection: Selection | None = None,
    digest: str | None = None,
) -> Contents:
    """From a pickle or a manifest. Files are not read: each is checked at its first use."""
    contents = Contents(opening, eos, bos)
    changed = ValueError(f"the corpus in {opening} has changed since it was first opened")
    try:
        contents = contents.viewing(windows, selection)
        contents.core = contents.core.with_bounds(bounds)
    except ValueError:
        raise changed from None
    if opening.is_in_memory and contents.fingerprint != fingerprint:
        raise changed
    vars(contents).update(fingerprint=fingerprint, _digests=[digest])
    return contents


def in_windows(
    origins: NDArray[np.int64], firsts: NDArray[np.int64], starts: NDArray[Any], stops: NDArray[Any]
) -> NDArray[np.int64]:
    """Those of the files' documents that lie in a range of their file, counted through those."""
    files = np.searchsorted(firsts, origins, "right") - 1
    rows, sizes = origins - (firsts[:-1] + starts)[files], stops - starts
    is_inside = (rows >= 0) & (rows < sizes[files])
    found: NDArray[np.int64] = (rows + (np.cumsum(sizes) - sizes)[files])[is_inside]
    return found


def lacks_targets(contents: Contents, parts: Iterable[int]) -> bool:
    """Whether the masks of these parts start with nothing but 0. It usually reads little."""
    left = _SEARCHED_TOKENS
    for at in parts:
        end = min(contents.parts[at].tokens, left)
        for start in range(0, end, _TOKENS_AT_ONCE):
            if contents.core.read(at, start, min(start + _TOKENS_AT_ONCE, end), True).any():
                return False
        left -= end
    return left < _SEARCHED_TOKENS


def masks_of(contents: Contents) -> Iterator[Any]:
    """Each document's."""
    for part, start, stop in map(contents.core.locate, range(contents.core.documents)):
        if not contents.opening.is_in_memory and contents.parts[part].loss_checksum is None:
            yield np.ones(stop - start, bool)
        else:
            values = contents.core.read(part, start, stop, True)
            # A column's values may be wider than a byte.
            yield values.reshape(stop - start, -1 if stop > start else 0).any(axis=1)
