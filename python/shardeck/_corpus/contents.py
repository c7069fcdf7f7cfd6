"""What a corpus holds: an opening, and what splits and selections have left of it."""

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray

from shardeck._base import changed, checks, digest
from shardeck._corpus.selection import Selection, digest_of, origins_of, select
from shardeck._files import Places, side_by_side
from shardeck._formats import Files, Opening

#: Where some documents start and stop, and then their tokens.
Bounds: TypeAlias = tuple[int, int, int, int]
#: The bounds, the fingerprint, the extents, the selection and its digest.
View: TypeAlias = tuple[Bounds, str, list[Bounds] | None, Selection | None, str | None]

# A mask is refused if so many of its first tokens hold no target.
_SEARCHED_TOKENS, _TOKENS_AT_ONCE = 1 << 22, 1 << 16
_ONE_MARKER = (
    "if it stands once between documents, pass it as eos alone. If it stands twice, either would "
    "make a document of one token: pass neither, or give the documents an index with Corpus.write"
)
_NO_MARKER = "pass neither, since these files have an index that marks their documents"


class Contents:
    """The parts are narrowed to their extents, then selected from, and then cut to the bounds."""

    #: What a split has left of each file. Rust and a manifest call them windows.
    extents: list[Bounds] | None = None
    selection: Selection | None = None

    def __init__(self, opening: Opening, eos: Any = None, bos: Any = None) -> None:
        self.opening, self.parts, self.core = opening, opening.parts, opening.core
        self.indexed, self.dtype = opening.indexed, opening.dtype
        #: The bounds before a plain split.
        self.uncut = self.core.bounds
        #: Its selection's digest, once that is known. All the splits of a selection share it.
        self._digests: list[str | None] = []
        highest = min(np.iinfo(self.dtype).max, checks.MAX_SIZE)
        self.eos = None if eos is None else checks.integer("eos", eos, 0, highest)
        self.bos = None if bos is None else checks.integer("bos", bos, 0, highest)
        if self.eos is not None and self.eos == self.bos:
            cure = _NO_MARKER if self.indexed else _ONE_MARKER
            raise ValueError(f"eos and bos are both {self.eos}: {cure}")

    def __str__(self) -> str:
        selected = "a selection from " * bool(self.selection)
        return f"{'a split of ' * self.is_split}{selected}{self.opening}"

    @property
    def is_split(self) -> bool:
        return self.core.bounds != self.uncut or bool(self.extents and not self.selection)

    @property
    def units(self) -> int:
        """How many there are of what a split counts."""
        return self.core.documents if self.indexed else self.core.tokens

    def slice(self, start: int, stop: int) -> "Contents":
        return changed(self, core=self.core.slice(start, stop))

    def viewing(self, extents: list[Bounds] | None, selection: Selection | None) -> "Contents":
        """Another view of the same opening. It reads nothing."""
        core = self.opening.core if extents is None else self.opening.core.with_windows(extents)
        core = core if selection is None else selection.over(core)
        view = {"extents": extents, "selection": selection, "uncut": core.bounds}
        return changed(self, core=core, _digests=[], **view)

    def select(self, documents: Any) -> "Contents":
        if not self.indexed:
            raise ValueError(
                f"select needs a document index, and there is none in {self}: open only the files "
                "that you want, or give the documents an index with `shardeck index`"
            )
        # The extents keep what a split has held out, which the table alone would forget.
        is_cut = not self.selection and self.core.bounds != self.uncut
        whole = self.viewing(self.core.windows(), None) if is_cut else self
        return whole.viewing(whole.extents, select(whole.core, documents, self.opening.unit))

    def places(self) -> Places:
        """The way to the files beside its own. It must not be in memory."""
        return Places(cast(Files, self.opening).settings.storage())

    def stretches(self) -> list[tuple[int, int, int]]:
        """Each part that it has tokens of, and which. A selection gives what it chooses from."""
        extents = enumerate(self.core.windows())
        return [(at, start, stop) for at, (_, _, start, stop) in extents if start < stop]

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
        return self.numbering()(origins)

    def numbering(self) -> Callable[[NDArray[np.int64]], NDArray[np.int64]]:
        """It keeps those of the files' documents that lie in its extents, and renumbers them."""
        firsts = self.opening.firsts
        starts, stops = np.array(self.core.windows(), np.int64).T[:2]
        sizes = stops - starts

        def numbers(origins: NDArray[np.int64]) -> Any:
            files = np.searchsorted(firsts, origins, "right") - 1
            rows = origins - (firsts[:-1] + starts)[files]
            return (rows + (np.cumsum(sizes) - sizes)[files])[(rows >= 0) & (rows < sizes[files])]

        return numbers

    def document(self, number: int) -> NDArray[Any]:
        return self.tokens(*self.core.locate(number)).astype(self.dtype, copy=False)

    def tokens(self, part: int, start: int, stop: int) -> NDArray[Any]:
        """In the part's own type."""
        return self.core.read(part, start, stop).view(self.parts.dtypes[part])

    @cached_property
    def fingerprint(self) -> str:
        if not self.opening.holds_records:
            return f"{self.core.fingerprint():016x}"
        # It reads no shard. It is part of the state format.
        known = (self.parts.by_name[name] for name in ("size", "checksum", "index_checksum"))
        starts, stops = np.array(self.core.windows(), np.uint64).T[:2]
        shards = np.array([*known, starts, stops], np.uint64).T[starts < stops].ravel()
        known_digest = self.digest if self.core.bounds == self.uncut else None
        chosen = [int(known_digest or digest_of(self.core), 16)] if self.selection else []
        return digest(np.append(shards, np.array(chosen, np.uint64)))

    @property
    def digest(self) -> str | None:
        """What tells its selection from any other. An earlier release's manifest has none."""
        if self.selection and not self._digests:
            self._digests.append(digest_of(self.core.with_bounds(self.uncut)))
        return self._digests[0] if self.selection else None

    def __reduce__(self) -> tuple[Any, ...]:
        view = self.core.bounds, self.fingerprint, self.extents, self.selection, self.digest
        return restored, (self.opening, self.eos, self.bos, view)


def restored(opening: Opening, eos: Any, bos: Any, view: View) -> Contents:
    """From a pickle or a manifest. Files are not read: each is checked at its first use."""
    bounds, fingerprint, extents, selection, digest = view
    contents = Contents(opening, eos, bos)
    other = ValueError(f"the corpus in {opening} has changed since it was first opened")
    try:
        contents = contents.viewing(extents, selection)
        contents.core = contents.core.with_bounds(bounds)
    except ValueError as error:
        raise (other if opening.is_in_memory else error) from None
    if opening.is_in_memory and contents.fingerprint != fingerprint:
        raise other
    vars(contents).update(fingerprint=fingerprint, _digests=[digest])
    return contents


def take_fingerprints(listed: Iterable[Contents]) -> None:
    """Side by side, which `cached_property` would not allow before Python 3.12."""
    lacking = [each for each in listed if "fingerprint" not in vars(each)]
    take = vars(Contents)["fingerprint"].func
    found = side_by_side(take, lacking, (each.parts.paths[0] for each in lacking))
    for each, fingerprint in zip(lacking, found, strict=True):
        vars(each).update(fingerprint=fingerprint)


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
