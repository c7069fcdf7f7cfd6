"""A corpus cut into sequences, lap by lap: all of `Sequences` that needs no torch."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from shardeck import _core
from shardeck._base import COUNTED, Ticket, checks, is_starting_a_worker
from shardeck._corpus import cost, overlap, rest
from shardeck._corpus.corpus import Corpus, contents_of
from shardeck._corpus.lap_readers import Arrays, Draws, Tokens
from shardeck._corpus.packing import Lengths, Packing, all_lengths, report_too_long
from shardeck._state import Stage, Stretch, exclusions, next_lap

# Each style's keys for the arrays that the core's `fill` takes, in its order: the inputs, the
# targets, the positions, the unshifted labels and the mask. "" is one that the style lacks.
_KEYS = {
    "plain": ("input_ids", "targets", "position_ids"),
    # A model that is given shift_labels uses them as they are. If a collator drops them, it shifts
    # the labels itself, and loses only the last target.
    "transformers": ("input_ids", "shift_labels", "position_ids", "labels"),
    "megatron": ("tokens", "labels", "position_ids", "", "loss_mask"),
}
_TYPES = {
    style: {key: np.dtype(np.float32 if key == "loss_mask" else np.int64) for key in keys if key}
    for style, keys in _KEYS.items()
}
STYLES = tuple(_KEYS)
_MAX_LAP = 2**64 - 1
_IGNORED, _ROWS_SEARCHED = -100, 1024

Isolation: TypeAlias = bool | Literal["positions"]
Shuffle: TypeAlias = bool | Literal["cuts"]


class Cutting(Tokens):
    def __init__(
        self,
        corpus: Corpus,
        seq_len: int,
        seed: int = 0,
        shuffle: Shuffle = True,
        isolate_documents: Isolation = True,
        excluded: exclusions.Documents | None = None,
        varlen: bool = False,
        packing: Packing | None = None,
        lengths: Lengths | None = None,
        stages: Sequence[Stage] = (),
        repeats_rest: bool = False,
    ) -> None:
        """`lengths` come with a pickle, so that no other process repeats the pass over them.

        With `stages`, these are the rest after the last of those, and then whole laps. A state
        from an earlier release may describe a run that read its rest again instead.
        """
        contents = contents_of(corpus)
        self.corpus = corpus
        self.seq_len = checks.integer("seq_len", seq_len, 1)
        self.seed = checks.seed(seed)
        self.shuffle = _flag_or("shuffle", shuffle, "cuts")
        self.isolation = _flag_or("isolate_documents", isolate_documents, "positions")
        #: It changes no array here. It is kept for those who find these inside a dataset.
        self.varlen = checks.flag("varlen", varlen)
        self.excluded = np.empty(0, np.uint64) if excluded is None else excluded
        self.packing, whole, self._lost = packing, None, None
        self.stages = list(stages)
        after = rest.core_after(contents, self.stages)
        later = None if repeats_rest else next_lap(self.stages, self.seed)
        if packing:
            packing.check_fits(contents, self.seq_len)
            self.pad_token = packing.pad_token
        elif corpus.num_tokens <= self.seq_len:
            raise ValueError(
                f"the corpus is shorter than one sequence: seq_len {self.seq_len:,} needs "
                f"{self.seq_len + 1:,} tokens, and there are {corpus.num_tokens:,} in {contents}"
            )
        if packing and packing.kind == "whole":
            self.shuffle = bool(self.shuffle)  # There are no cuts to move.
            if lengths is None:
                lengths = all_lengths(contents)
                self._lost = report_too_long(contents, lengths, self.seq_len, packing.too_long)
            whole = lengths, packing.too_long
        # A packed document is whole, though a chat has eos after each turn. An array's row is not.
        is_divided = not packing or any(part.format == "npy" for part in contents.parts.kinds)
        self._core = _core.Sequences(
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
            whole=whole,
            pad=self.pad_token or 0,
            stop=contents.bos if contents.eos is None else None,
            after=after,
            later=later and (later.lap % 2**64, later.order_seed or 0, later.source),
        )
        self._count, self._repeats_rest = self._core.count, repeats_rest
        self.is_rest = after is not None
        self._rest_rows = later and _core.Sequences.count_in(self._core.tokens, self.seq_len)
        self.reads_by_ranges = contents.opening.reads_by_ranges
        self.has_loss_masks = contents.opening.has_loss_masks
        if self.shuffle or whole:
            contents.core.expect_random_reads()

    def __len__(self) -> int:
        return self._count

    def describe(self) -> dict[str, Any]:
        contents = contents_of(self.corpus)
        described: dict[str, Any] = {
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
        if self._rest_rows is not None:
            described["rest"] = self._rest_rows
        if contents.selection:
            described["selection"] = contents.digest
        if record := exclusions.record_of(self.excluded):
            described["excluded"] = record
        eos, bos = (contents.eos, contents.bos) if self.isolation else (None, None)
        marks = {"isolate_documents": self.isolation, "eos": eos, "bos": bos}
        return described | {"marks": marks, "files": overlap.described_files(contents)}

    def stretches(self) -> list[Stretch]:
        return overlap.stretches_of(contents_of(self.corpus))

    def starts_with(self, saved: dict[str, Any]) -> bool:
        return overlap.starts_with(contents_of(self.corpus), saved)

    def warn_of_cost(self) -> None:
        contents = contents_of(self.corpus)
        if self.shuffle is True or self.packing or contents.selection:
            cost.warn_once(contents, self.seq_len, is_packed=bool(self.packing))

    def report_losses(self) -> None:
        """Tells what `too_long` leaves out, and raises if that is every target."""
        if not self._lost:
            return
        rows = overlap.spread(range(self._count), _ROWS_SEARCHED) if self.has_loss_masks else []
        targets = (self.arrays([(row, 0)], "plain")["targets"] for row in rows)
        if rows and all((each == _IGNORED).all() for each in targets):
            raise ValueError(
                f"{self._lost}. That leaves no target in {len(rows):,} rows, as the loss masks "
                'are 0 in all that is kept: use a greater seq_len, or too_long="split"'
            )
        checks.warn(self._lost)

    def will_need(self, draws: Draws) -> Ticket:
        return self._core.will_need(draws, COUNTED.get())

    def spans(self, index: int, lap: int) -> list[tuple[int, int, int]]:
        index = checks.subscript("index", index, self._count)
        return self._core.spans(index, checks.integer("lap", lap, 0, _MAX_LAP))

    def holding(self, document: int, lap: int) -> list[range]:
        """The sequences of a lap whose spans name a document, as ascending ranges."""
        document = checks.subscript("document", document, len(self.corpus))
        ranges = self._core.holding(document, checks.integer("lap", lap, 0, _MAX_LAP))
        return [range(start, stop) for start, stop in ranges]

    def arrays(self, draws: Draws, style: str, *, stacked: bool = True) -> Arrays:
        """A row for each (index, lap). Without `stacked`, the one draw's own arrays."""
        arrays = _empty((len(draws), self.seq_len) if stacked else (self.seq_len,), style)
        self._fill(draws, arrays, style, None)
        return arrays

    def fill(self, batch: Arrays, slots: list[bool], draws: Draws, style: str) -> None:
        """Writes the marked rows of a batch that several corpora share. The first allocates it."""
        if not batch:
            batch |= _empty((len(slots), self.seq_len), style)
        keys, seq_len = _TYPES[style], batch["position_ids"].shape[1]
        if batch.keys() != keys.keys() or seq_len != self.seq_len:
            raise ValueError(
                f"sequences of {self.seq_len:,} tokens in the style {style!r} cannot share a batch "
                f"with ones of {seq_len:,} that have the keys {list(batch)}"
            )
        self._fill(draws, batch, style, slots)

    def _fill(self, draws: Draws, arrays: Arrays, style: str, slots: list[bool] | None) -> None:
        # By position: keywords cost time in every item.
        arguments: Any = map(arrays.get, _KEYS[style])
        self._core.fill(draws, slots, COUNTED.get(), *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        options = (self.seed, self.shuffle, self.isolation, self.excluded, self.varlen)
        packing = (self.packing, self._core.lengths())
        arguments = self.corpus, self.seq_len, *options, *packing, self.stages, self._repeats_rest
        return Cutting, arguments, {"seen": self.seen if is_starting_a_worker() else None}


def style_of(arrays: Arrays) -> str:
    return next(style for style, keys in _TYPES.items() if keys.keys() == arrays.keys())


def _flag_or(name: str, value: Any, word: str) -> Any:
    if isinstance(value, str) and value == word:
        return word
    try:
        return checks.flag(name, value)
    except TypeError:
        raise TypeError(
            f'{name} must be True, False or "{word}", got {checks.show(value)}'
        ) from None


def _empty(shape: tuple[int, ...], style: str) -> Arrays:
    return {key: np.empty(shape, dtype) for key, dtype in _TYPES[style].items()}
