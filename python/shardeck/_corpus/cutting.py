"""A corpus cut into sequences, lap by lap: which tokens each one holds."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np

from shardeck import _core
from shardeck._base import checks
from shardeck._corpus import cost, overlap, rest
from shardeck._corpus.corpus import Corpus, contents_of
from shardeck._corpus.packing import Lengths, Packing, all_lengths, report_too_long
from shardeck._state import Part, Stage, Stretch, exclusions, next_lap

_MAX_LAP = 2**64 - 1

Isolation: TypeAlias = bool | Literal["positions"]
Shuffle: TypeAlias = bool | Literal["cuts"]


class Cutting:
    """With `stages`, it is the rest after the last of those, and then whole laps.

    A state from an earlier release may describe a run that read its rest again instead.
    """

    def __init__(
        self,
        corpus: Corpus,
        seq_len: int,
        seed: int = 0,
        shuffle: Shuffle = True,
        isolate_documents: Isolation = True,
        excluded: exclusions.Documents | None = None,
        packing: Packing | None = None,
        stages: Sequence[Stage] = (),
        repeats_rest: bool = False,
    ) -> None:
        self.corpus, self._contents = corpus, (contents := contents_of(corpus))
        self.seq_len, self.seed = checks.integer("seq_len", seq_len, 1), checks.seed(seed)
        self.shuffle = _flag_or("shuffle", shuffle, "cuts")
        self.isolation = _flag_or("isolate_documents", isolate_documents, "positions")
        self.excluded = np.empty(0, np.uint64) if excluded is None else excluded
        self.packing, self.pad_token = packing, packing and packing.pad_token
        self.stages = list(stages)
        self._later = None if repeats_rest else next_lap(self.stages, self.seed)
        self.has_loss_masks = contents.opening.has_loss_masks
        #: What `too_long` leaves out, in words.
        self.lost: str | None = None
        if packing:
            packing.check_fits(contents, self.seq_len)
        elif corpus.num_tokens <= self.seq_len:
            raise ValueError(
                f"the corpus is shorter than one sequence: seq_len {self.seq_len:,} needs "
                f"{self.seq_len + 1:,} tokens, and there are {corpus.num_tokens:,} in {contents}"
            )
        lengths = None
        if packing and packing.kind == "whole":
            self.shuffle, lengths = bool(self.shuffle), all_lengths(contents)  # It has no cuts.
            self.lost = report_too_long(contents, lengths, self.seq_len, packing.too_long)
        self._cut(lengths)

    def _cut(self, lengths: Lengths | None) -> None:
        contents, packing, later = self._contents, self.packing, self._later
        after = rest.core_after(contents, self.stages)
        # A packed document is whole, though a chat has eos after each turn. An array's row is not.
        is_divided = not packing or any(part.format == "npy" for part in contents.parts.kinds)
        self.core = _core.Sequences(
            contents.core,
            self.seq_len,
            self.seed % 2**64 if self.shuffle else None,
            bool(self.isolation),
            contents.eos if is_divided else None,
            contents.bos if is_divided else None,
            self.excluded,
            keep_first_targets=self.isolation == "positions",
            keep_order=self.shuffle == "cuts",
            best_fit=bool(packing and packing.kind == "best_fit"),
            whole=(lengths, packing.too_long) if packing and lengths is not None else None,
            pad=self.pad_token or 0,
            stop=contents.bos if contents.eos is None else None,
            after=after,
            later=later and (later.lap % 2**64, later.order_seed or 0, later.source),
        )
        self._count, self.is_rest = self.core.count, after is not None
        self.reads_by_ranges = contents.opening.reads_by_ranges
        if self.shuffle or lengths is not None:
            contents.core.expect_random_reads()

    def __len__(self) -> int:
        return self._count

    @cached_property
    def description(self) -> Part:
        return self.describe()

    def describe(self) -> Part:
        contents = self._contents
        described: Part = {
            "documents": len(self.corpus),
            "tokens": self.corpus.num_tokens,
            "fingerprint": contents.fingerprint,
            "seq_len": self.seq_len,
            "seed": self.seed,
            # With no index the two ways are one, so a state of either resumes under the other.
            "shuffle": self.shuffle if contents.indexed else bool(self.shuffle),
        }
        if self.packing:
            kind, too_long, _ = self.packing
            described |= {"packing": kind, "too_long": too_long, "rows": self._count}
        if self.stages:
            described |= {"after": self.stages, "rows": self._count}
        if self._later:
            described["rest"] = _core.Sequences.count_in(self.core.tokens, self.seq_len)
        if contents.selection:
            described["selection"] = contents.digest
        if record := exclusions.record_of(self.excluded):
            described["excluded"] = record
        eos, bos = (contents.eos, contents.bos) if self.isolation else (None, None)
        marks = {"isolate_documents": self.isolation, "eos": eos, "bos": bos}
        return described | {"marks": marks, "files": overlap.described_files(contents)}

    def stretches(self) -> list[Stretch]:
        """A fingerprint stands for a copy of the files, or for an earlier stage's."""
        copies = (Stretch(each["fingerprint"], 0, 1) for each in (self.description, *self.stages))
        return [*copies, *overlap.stretches_of(self._contents)]

    def starts_with(self, saved: Part) -> bool:
        return overlap.starts_with(self._contents, saved)

    def warn_of_cost(self) -> None:
        if self.shuffle is True or self.packing or self._contents.selection:
            cost.warn_once(self._contents, self.seq_len, is_packed=bool(self.packing))

    def spans(self, index: int, lap: int) -> list[tuple[int, int, int]]:
        """Where a sequence's tokens lie, as (document, start, stop)."""
        index = checks.subscript("index", index, self._count)
        return self.core.spans(index, checks.integer("lap", lap, 0, _MAX_LAP))

    def holding(self, document: int, lap: int) -> list[range]:
        """The sequences of a lap whose spans name a document, as ascending ranges."""
        return [range(*ends) for ends in self.core.holding(document, lap)]


def _flag_or(name: str, value: Any, word: str) -> Any:
    if isinstance(value, str) and value == word:
        return word
    try:
        return checks.flag(name, value)
    except TypeError:
        raise TypeError(
            f'{name} must be True, False or "{word}", got {checks.show(value)}'
        ) from None
