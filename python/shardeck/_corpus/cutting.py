"""A corpus cut into sequences, lap by lap: which tokens each one holds."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np

from shardeck import _core
from shardeck._base import checks, costs
from shardeck._corpus import overlap
from shardeck._corpus.corpus import Corpus, contents_of
from shardeck._corpus.packing import Lengths, Packing, all_lengths, report_too_long
from shardeck._files import urls
from shardeck._state import Description, Stage, Stretch, codec, exclusions, progress

_MAX_LAP = 2**64 - 1
_IF_CONCATENATED = (
    'If the documents were shuffled when they were written, pass shuffle="cuts", which takes 1 to '
    "about 4 requests a sequence"
)
_OTHERWISE = "If that is too much, copy the files to a disk"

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
        self.corpus, self.contents = corpus, (contents := contents_of(corpus))
        self.seq_len, self.seed = checks.integer("seq_len", seq_len, 1), checks.seed(seed)
        self.shuffle = _flag_or("shuffle", shuffle, "cuts")
        self.isolation = _flag_or("isolate_documents", isolate_documents, "positions")
        self.excluded = np.empty(0, np.uint64) if excluded is None else excluded
        self.packing, self.pad_token = packing, packing and packing.pad_token
        self.stages = list(stages)
        self._later = None if repeats_rest else progress.next_lap(self.stages, self.seed)
        self.has_loss_masks = contents.opening.has_loss_masks
        #: What `too_long` leaves out, in words and in tokens.
        self.lost: str | None = None
        self.tokens_lost = 0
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
            report = report_too_long(contents, lengths, self.seq_len, packing.too_long)
            self.tokens_lost, self.lost = report
        self._cut(lengths)

    def _cut(self, lengths: Lengths | None) -> None:
        contents, packing, later = self.contents, self.packing, self._later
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
            after=(after := self._earlier()),
            later=later and (later.lap % 2**64, later.order_seed or 0, later.source, later.chunk),
        )
        self._count, self.is_rest = self.core.count, after is not None
        self.reads_by_ranges = contents.opening.reads_by_ranges
        if self.shuffle or lengths is not None:
            contents.core.expect_random_reads()

    def _earlier(self) -> Any:
        """The stage before: its sequences, their lap, its order and its draws. It reads nothing."""
        checks.integer("the number of earlier stages", len(self.stages), 0, codec.MOST_STAGES)
        after, (document, _, token, _) = None, self.contents.core.bounds
        # A stage that drew nothing is passed over, so that it cuts no document.
        for stage in map(Description, progress.stages_of_the_lap(self.stages)):
            reached, (documents, tokens) = progress.Progress.read(stage), stage.counts()
            bounds = document, document + documents, token, token + tokens
            shuffle, seed = stage.get("shuffle"), checks.seed(stage.get("seed")) % 2**64
            earlier = _core.Sequences(
                self.contents.core.with_bounds(bounds),
                stage.number("seq_len"),
                seed if shuffle else None,
                *(False, None, None, np.empty(0, np.uint64)),  # no mark moves a token
                keep_order=shuffle == "cuts",
                after=after,
            )
            lap = 0 if reached.order_seed is None else reached.lap
            after = earlier, lap, reached.order(earlier.count), reached.drawn
        return after

    def __len__(self) -> int:
        return self._count

    @cached_property
    def description(self) -> Description:
        return Description(self.describe())

    def describe(self) -> dict[str, Any]:
        contents = self.contents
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
        return [*copies, *overlap.stretches_of(self.contents)]

    def starts_with(self, saved: Description) -> bool:
        return overlap.starts_with(self.contents, saved)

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


def warn_of_cost(cutting: Cutting) -> None:
    """Once, over a bucket, which charges for each request."""
    contents, seq_len, is_packed = cutting.contents, cutting.seq_len, cutting.packing
    opening, core = contents.opening, contents.core
    is_scattered = contents.indexed and (cutting.shuffle is True or is_packed or contents.selection)
    if opening.has_told_cost or not (is_scattered and opening.reads_by_ranges):
        return
    if not (remote := [part for part in contents.parts if urls.is_url(part.path)]):
        return
    spans = 1 + seq_len * core.documents / core.tokens
    spans *= 1 + opening.has_loss_masks
    requests = spans * core.tokens / seq_len
    dollars, index = costs.of_requests(requests), sum(part.index_size for part in remote)
    if not dollars:
        return
    opening.has_told_cost = True
    way, cure = ("packing", _OTHERWISE) if is_packed else ("the default tape", _IF_CONCATENATED)
    if contents.selection:
        way, cure = "reading", _OTHERWISE
    checks.warn(
        f"{way} over {contents} takes a request for each document in a sequence: about "
        f"{spans:.1f} a sequence and {requests:,.0f} a lap, or ${dollars:,.2f} at S3's price. Each "
        f"process also reads up to {index / 1e6:,.0f} MB of index, and reads it again unless it "
        f"fits in 256 MiB or the corpus has a cache. {cure}"
    )
