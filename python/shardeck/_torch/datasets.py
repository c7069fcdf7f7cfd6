"""The public datasets: torch's interface to a source."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, Literal

from torch.utils.data import ConcatDataset, Dataset

from shardeck._base import checks
from shardeck._corpus import Corpus, Isolation, Kind, Packing, Shuffle, TooLong, blocklist, rest
from shardeck._implicit import check_stock_trainer, is_measuring_to_shuffle, is_under_a_subset
from shardeck._sources import (
    Concatenation,
    Mapped,
    Source,
    draws,
    items_at,
    refuse_part,
    sequences,
    source_of,
)
from shardeck._state import NEW_LAP


class SourceDataset(Dataset[Any]):
    """A loader of ours reads its source. These methods are for all other code."""

    #: Whether it is a mixture's sources, which a plain shuffle would read without their weights.
    _is_mixture = False

    def __init__(self, source: Source) -> None:
        self._shardeck_source = source  # a name that no user's subclass has taken

    def map(
        self, fn: Callable[[Any], Any], on_error: Literal["raise", "replace"] = "raise"
    ) -> "SourceDataset":
        """A dataset of `fn(item)` for each of these items, computed in the loader's workers.

        Laps, saved state, look-ups and reading ahead work as they do without it. Under
        `seed_samples=True`, the global generators are seeded before each call of `fn`.

        With `on_error="replace"`, an item that `fn` fails on gives way to another of the same
        source, which is the same on any ranks. A loader's `read_stats` counts those, and it is an
        error if they are frequent.
        """
        mapped = SourceDataset(Mapped(source_of(self), fn, on_error))
        vars(mapped).update(_is_mixture=self._is_mixture)
        return mapped

    def __setattr__(self, name: str, value: Any) -> None:
        checks.refuse_if_ignored(self, name, value)
        super().__setattr__(name, value)

    def __len__(self) -> int:
        check_stock_trainer()  # Here too, since a worker cannot see the Trainer.
        if self._is_mixture and is_measuring_to_shuffle():
            refuse_even_shuffle(self)
        return len(self._shardeck_source)

    def __getitem__(self, index: int) -> Any:
        return _items(self._shardeck_source, [index], is_alone=True)[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if type(self).__getitem__ is not SourceDataset.__getitem__:  # a subclass's own items
            return [self[index] for index in indices]
        return _items(self._shardeck_source, indices, is_alone=False)


def _items(source: Source, indices: Sequence[int], *, is_alone: bool) -> list[Any]:
    check_stock_trainer()
    if source.replaces and is_under_a_subset():
        refuse_part("Subset")
    return items_at(source, indices, is_alone=is_alone)


class Concat(SourceDataset, ConcatDataset[Any]):
    """A `ConcatDataset` whose parts cannot be replaced."""

    def __init__(self, datasets: Sequence[Any], source_key: str | None = None) -> None:
        super().__init__(Concatenation(list(map(source_of, datasets)), source_key))
        ends = list(accumulate(map(len, datasets)))
        vars(self).update(datasets=tuple(datasets), cumulative_sizes=ends, source_key=source_key)
        self._is_mixture = len(datasets) > 1
        sequences.check_can_mix(self)


def refuse_even_shuffle(dataset: Any) -> None:
    if isinstance(dataset, SourceDataset) and dataset._is_mixture:  # noqa: SLF001 (this file's)
        raise ValueError(
            "dataset is a mixture's concat(), and shuffling it evenly would ignore the "
            "weights: pass the mixture as sampler= (or a Trainer's train_sampler=). If every "
            "sample should come once, pass torch.utils.data.ConcatDataset([dataset])"
        )


class Sequences(SourceDataset):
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

    _shardeck_source: sequences.SequenceSource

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
        packed = Packing.checked(packing, too_long, pad_token)
        if packed and after is not None:
            raise ValueError(
                f"packing={packing!r} cannot be used with after, since a rest holds pieces of "
                f"documents. {NEW_LAP}"
            )
        documents, stages = blocklist.excluded(corpus, exclude), []
        if after is not None:
            stages = rest.stages_before(corpus, after, seed, documents, bool(isolate_documents))
        cutting = (corpus, seq_len, seed, shuffle, isolate_documents, documents, packed, stages)
        super().__init__(sequences.SequenceSource(style, varlen, *cutting))

    @property
    def corpus(self) -> Corpus:
        """The documents that `spans` and `exclude` number."""
        return self._shardeck_source.corpus

    @property
    def seq_len(self) -> int:
        """The length of each of an item's tensors."""
        return self._shardeck_source.seq_len

    def spans(self, index: int, lap: int | None = None) -> list[tuple[int, int, int]]:
        """Where a sequence's `seq_len + 1` tokens lie, as (document, start, stop).

        With packing, they are the row's inputs, without its padding. The lap is by default the one
        in which a sampler drew `index`, or 0 for a plain int.
        """
        return self._shardeck_source.spans(index, draws.lap_of(index) if lap is None else lap)

    def __repr__(self) -> str:
        return f"<{len(self):,} Sequences of {self.seq_len:,} tokens from {self.corpus!r}>"


def sequences_of(source: sequences.SequenceSource) -> Sequences:
    SourceDataset.__init__(dataset := object.__new__(Sequences), source)
    return dataset
