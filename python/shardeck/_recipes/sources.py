"""One source of a recipe, opened: what it trains on, what it holds out, and what it excludes."""

import inspect
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from shardeck import _core
from shardeck._corpus import (
    Corpus,
    Cutting,
    Packing,
    blocklist,
    contents_of,
)
from shardeck._files import Settings
from shardeck._recipes.entries import Origin
from shardeck._state import Stage, exclusions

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
