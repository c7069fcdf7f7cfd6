"""A recipe's sources, opened: what each trains on, what it holds out, and what it excludes."""

import inspect
from collections.abc import Iterator, Sequence
from fractions import Fraction
from numbers import Real
from typing import Any, NamedTuple

from shardeck import _core
from shardeck._base import show
from shardeck._corpus import (
    Corpus,
    Cutting,
    Packing,
    blocklist,
    contents_of,
    sharing,
    stretches_of,
    take_fingerprints,
)
from shardeck._files import Settings, side_by_side
from shardeck._recipes import spec
from shardeck._recipes.entries import Origin
from shardeck._state import Stage, Stretch, exclusions

_OF_A_CORPUS = inspect.signature(Corpus).parameters.keys()


class Lap(NamedTuple):
    """All of a source, at one length."""

    rows: int
    #: Those of a row that are not padding, on average.
    real_tokens: float


class OpenSource:
    def __init__(
        self, origin: Origin, name: str, options: dict[str, Any], scale: Fraction, secrets: Settings
    ) -> None:
        self.name, self.key, self.origin, self._options = name, ("sources", name), origin, options
        self.seed: int = options.get("seed", 0)
        self.max_laps: Fraction | None = options.get("max_laps")
        self.validation: float = options.get("validation", 0.0)
        self._laps: dict[int, Lap] = {}
        with origin.blaming(self.key):
            kind, too_long = options.get("packing"), options.get("too_long")
            self.packing = Packing.checked(kind, too_long, options.get("pad_token", 0))
            self.whole = self.train = self._open(secrets)
            self.held_out = None
            if share := self.validation:
                self.train, self.held_out = self.whole.split([1 - share, share], by="file")
            if scale != 1 and self.train.num_tokens:
                self.train = self.train.sample(
                    max(int(self.train.num_tokens * scale), 1), self.seed
                )
        if self.held_out is not None and self.held_out.num_tokens < 2:
            raise origin.refusal(
                self.key,
                f"holds out nothing, since its files are too small for {share * 100:g}% of each: "
                "give it a `validation` of its own, which may be 0",
            )
        own = options.get("exclude", {})
        if not isinstance(own, dict) and self.train is not self.whole:
            raise origin.refusal(
                (*self.key, "exclude"),
                "numbers the documents, but validation and scale renumber them: give each file's "
                "rows, as in {web/0.bin: [17, 42]}",
            )
        self.blocklists: list[Any] = [own]

    def _open(self, secrets: Settings) -> Corpus:
        given = {key: value for key, value in self._options.items() if key in _OF_A_CORPUS}
        if isinstance(path := self._options["path"], Corpus):
            for key in given:
                raise ValueError(f"{key} would have no effect, because its Corpus is already open")
            return path
        given["storage_options"] = given.get("storage_options", {}) | secrets.options
        return Corpus(path, **given)

    @property
    def settings(self) -> dict[str, Any]:
        """What must stay as it is once the source has been read. It is part of the state format."""
        contents, packing = contents_of(self.whole), self.packing
        return {
            "validation": self.validation,
            "seed": self.seed,
            "shuffle": self._options.get("shuffle", True),
            "isolate_documents": self._options.get("isolate_documents", True),
            "packing": packing and packing.kind,
            "too_long": packing and packing.too_long,
            "eos": contents.eos,
            "bos": contents.bos,
        }

    def excluded(self, corpus: Corpus) -> exclusions.Documents:
        with self.origin.blaming((*self.key, "exclude")):
            return blocklist.union(corpus, self.blocklists)

    def lap(self, seq_len: int) -> Lap:
        if seq_len not in self._laps:
            tokens = self.train.num_tokens
            lap = Lap(_core.Sequences.count_in(tokens, seq_len), seq_len)
            if self.packing or not lap.rows:  # A Cutting says why there are none.
                cut = Cutting(self.train, seq_len, packing=self.packing)
                lap = Lap(len(cut), (tokens - cut.tokens_lost) / len(cut))
            self._laps[seq_len] = lap
        return self._laps[seq_len]

    def for_training(
        self, seq_len: int, stages: Sequence[Stage], first_lap: int
    ) -> tuple[Any, ...]:
        """The arguments of a `Cutting`. A packed source's new lap has another seed."""
        seed = (self.seed + first_lap) % 2**64 if first_lap else self.seed
        shuffle, isolation = map(self.settings.get, ("shuffle", "isolate_documents"))
        excluded = self.excluded(self.train)
        return self.train, seq_len, seed, shuffle, isolation, excluded, self.packing, stages

    def for_validation(self, held_out: Corpus, seq_len: int) -> tuple[Any, ...]:
        """Likewise. Every stage can score it, whatever the stage's length."""
        packing = self.packing and self.packing._replace(too_long="split")
        seq_len = seq_len if packing else min(seq_len, held_out.num_tokens - 1)
        isolation = self.settings["isolate_documents"]
        return held_out, seq_len, self.seed, False, isolation, self.excluded(held_out), packing


class OpenRecipe:
    def __init__(self, given: Any, scale: Any = 1, storage_options: Any = None) -> None:
        if isinstance(scale, bool) or not isinstance(scale, Real) or not 0 < float(scale) <= 1:
            raise ValueError(f"scale must be a number above 0, and at most 1, got {show(scale)}")
        self.scale = Fraction(repr(float(scale)))  # through its digits: 0.29 of 100 is 29
        secrets = Settings.checked(None, storage_options, None)
        self.origin, self.seed, options, self.stages, exclude = spec.read(given, secrets)

        def open_one(name: str) -> OpenSource:
            return OpenSource(self.origin, name, options[name], self.scale, secrets)

        paths = (str(each["path"]) for each in options.values())
        self.sources = dict(zip(options, side_by_side(open_one, list(options), paths), strict=True))
        take_fingerprints(contents_of(each.whole) for each in self.sources.values())
        self._check_are_apart()
        self._hand_out(exclude)

    def _hand_out(self, exclude: dict[str, Any]) -> None:
        """Gives each source its own files of the shared blocklist, and checks every list."""
        sources = list(self.sources.values())
        with self.origin.blaming(("exclude",)):
            shares = blocklist.by_corpus([each.whole for each in sources], exclude)
        for source, share in zip(sources, shares, strict=True):
            if isinstance(own := source.blocklists[0], dict):
                with self.origin.blaming((*source.key, "exclude")):
                    blocklist.by_corpus([source.whole], own)
            source.blocklists.append(share)
            source.excluded(source.whole)

    def _check_are_apart(self) -> None:
        """Each source counts its own laps and holds out its own documents."""
        sources = self.sources
        found = {name: list(_stretches(source)) for name, source in sources.items()}
        found = {name: found[name] for pair in sharing(found) for name in pair}
        for one, other in sharing(
            {n: own for n, own in found.items() if sources[n].validation < 1}
        ):
            if sources[one].validation != sources[other].validation:
                raise self.origin.refusal(
                    sources[other].key,
                    f"has files of {one!r} but another `validation`, so one would train on what "
                    "the other holds out: give both the same",
                )
        # Only a pass over their tables could tell whether selections share a document.
        found = {n: own for n, own in found.items() if not contents_of(sources[n].whole).selection}
        is_special = {n: bool(sources[n].max_laps) or sources[n].validation == 1 for n in found}
        pairs = [pair for pair in sharing(found) if any(map(is_special.get, pair))]
        for is_packed in (False, True):
            pairs += sharing(
                {n: own for n, own in found.items() if bool(sources[n].packing) == is_packed}
            )
        for one, other in pairs:
            raise self.origin.refusal(
                sources[other].key,
                f"has some of the same data as {one!r}, which would then repeat uncounted: list "
                "that data once, and give it a greater weight",
            )


def _stretches(source: OpenSource) -> Iterator[Stretch]:
    """A selection gives what it chooses from. A fingerprint stands for a copy of the files."""
    contents = contents_of(source.whole)
    yield from stretches_of(
        contents.viewing(contents.extents, None) if contents.selection else contents
    )
    yield Stretch(contents.fingerprint, 0, 1)
