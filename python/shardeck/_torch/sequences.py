"""A corpus as a dataset of training sequences."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch.utils.data import Dataset

from shardeck._base import checks, lap_of, refuse_if_ignored
from shardeck._corpus import (
    STYLES,
    Arrays,
    Corpus,
    Cutting,
    Draws,
    Isolation,
    Kind,
    LapReader,
    Packing,
    Shuffle,
    TooLong,
    checked_draws,
    contents_of,
    excluded,
    stages_before,
)
from shardeck._implicit import check_stock_trainer
from shardeck._sources import Batch, varlen_batch, varlen_item
from shardeck._state import NEW_LAP
from shardeck._torch.fillers import Filler

_Item: TypeAlias = dict[str, torch.Tensor]


class Sequences(Dataset[_Item], LapReader, Filler):
    """Sequences of `seq_len` tokens, cut from a corpus's documents laid end to end, or packed.

    Each lap lays the documents in another order and cuts them elsewhere. The lap comes with the
    index, from `shardeck.DataLoader` or a shardeck sampler built on this dataset, or else is 0.

    Args:
        corpus: The documents.
        seq_len: The length of each of an item's tensors.
        seed: Chooses every lap's order and cuts. It must be the same on all ranks.
        shuffle: "cuts" keeps the files' own order and moves only the cuts, so that a sequence is
            one read. It suits files that were shuffled when written. If False, every lap also has
            the same cuts.
        isolate_documents: Restart positions at each document, and ignore a target that lies in the
            next one. "positions" restarts them and keeps that target.
        style: "plain" gives `input_ids`, `targets` and `position_ids`. "transformers" and
            "megatron" give what those models take.
        exclude: Documents whose tokens are ignored as targets: their numbers, a mask, or a dict of
            each file's rows, as `Corpus.origin` gives them. A resume may add to them.
        varlen: Add the documents' boundaries, as variable-length attention kernels take them. A
            batch in the "transformers" style is then one row.
        packing: "whole" cuts no document that fits a row, and first reads every document's length.
            "best_fit" reads nothing first, and cuts few. A packed row ends in padding.
        too_long: What packing does with a document that is longer than `seq_len`. For "whole" it
            is "raise" by default, or "split", "truncate" or "drop". "best_fit" always splits.
        pad_token: The token that fills up a packed row. It is never a target.
        after: A run's saved state. The first lap is then what that run had not drawn in its
            current lap over this corpus, with any documents appended since. Whole laps follow.
    """

    _numpy: Cutting

    def __init__(
        self,
        corpus: Corpus,
        seq_len: int,
        *,
        seed: int = 0,
        shuffle: Shuffle = True,
        isolate_documents: Isolation = True,
        style: str = "plain",
        exclude: Iterable[int] | Mapping[Any, Any] = (),
        varlen: bool = False,
        packing: Kind | None = None,
        too_long: TooLong | None = None,
        pad_token: int = 0,
        after: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(style, str) or style not in STYLES:
            raise ValueError(f"style must be one of {STYLES}, got {checks.show(style)}")
        self._style = style
        packed = Packing.checked(packing, too_long, pad_token)
        if packed and after is not None:
            raise ValueError(
                f"packing={packing!r} cannot be used with after, since a rest holds pieces of "
                f"documents. {NEW_LAP}"
            )
        documents = excluded(contents := contents_of(corpus), exclude)
        stages = (
            []
            if after is None
            else stages_before(
                contents, after, checks.seed(seed), documents, bool(isolate_documents)
            )
        )
        options = (seed, shuffle, isolate_documents, documents, varlen, packed)
        self._numpy = Cutting(corpus, seq_len, *options, stages=stages)
        self._numpy.report_losses()
        self._numpy.warn_of_cost()
        self._count = len(self._numpy)

    @property
    def corpus(self) -> Corpus:
        """The documents that `spans` and `exclude` number."""
        return self._numpy.corpus

    @property
    def seq_len(self) -> int:
        """The length of each of an item's tensors."""
        return self._numpy.seq_len

    def spans(self, index: int, lap: int | None = None) -> list[tuple[int, int, int]]:
        """Where a sequence's `seq_len + 1` tokens lie, as (document, start, stop).

        With packing, they are the row's inputs, without its padding. The lap is by default the one
        in which a sampler drew `index`, or 0 for a plain int.
        """
        return self._numpy.spans(index, lap_of(index) if lap is None else lap)

    def __setattr__(self, name: str, value: Any) -> None:
        refuse_if_ignored(self, name, value)
        super().__setattr__(name, value)

    def __len__(self) -> int:
        check_stock_trainer()  # Here too, since a worker cannot see the Trainer.
        return self._count

    def __getitem__(self, index: int) -> _Item:
        item = _tensors(self._numpy.arrays(self._draws([index]), self._style, stacked=False))
        return varlen_item(item, self._style) if self._numpy.varlen else item

    def __getitems__(self, indices: Sequence[int]) -> list[_Item]:
        if type(self).__getitem__ is not Sequences.__getitem__:  # a subclass makes its own items
            return [self[index] for index in indices]
        batch = _tensors(self._numpy.arrays(self._draws(indices), self._style))
        rows = zip(*(tensor.unbind() for tensor in batch.values()), strict=True)
        items = [dict(zip(batch, row, strict=True)) for row in rows]
        return [varlen_item(item, self._style) for item in items] if self._numpy.varlen else items

    def _stack(self, draws: Draws) -> Batch:
        batch = _tensors(self._numpy.arrays(draws, self._style))
        return varlen_batch(batch, self._style) if self._numpy.varlen else batch

    def _fill(self, batch: Arrays, slots: list[bool], draws: Draws) -> None:
        self._numpy.fill(batch, slots, draws, self._style)

    def _draws(self, indices: Sequence[int]) -> Draws:
        check_stock_trainer()
        self._numpy.check_read(indices)
        return checked_draws(indices, self._count)

    def __repr__(self) -> str:
        return f"<{len(self):,} Sequences of {self.seq_len:,} tokens from {self.corpus!r}>"


def _tensors(arrays: dict[str, Any]) -> _Item:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
