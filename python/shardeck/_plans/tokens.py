"""Batches under a token budget."""

from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardeck import _core
from shardeck._base import checks
from shardeck._base.checks import MAX_SIZE, Indices, show
from shardeck._base.described import Inputs, not_held
from shardeck._orders.base import Order, digest, order_from
from shardeck._plans.windowed import Windowed

# How many evenly spaced lengths the saved state fingerprints. All of them would take a pass.
_DIGEST_SAMPLES = 256
# `verify` can afford a run of this many at each of those places.
_THOROUGH_RUN = 2**16


class TokenBatches(Windowed):
    kind = "tokens"
    noun = unit = "token batches"
    arrays = MappingProxyType({"lengths": "a TokenBatchSampler's lengths"})

    def __init__(
        self, samples: Order, lengths: Any, max_tokens: int, cost: str, steps_per_epoch: int | None
    ) -> None:
        self.lengths = checks.vector("lengths", lengths, integers=True)
        if len(self.lengths) != samples.dataset_size:
            raise ValueError(
                f"lengths has {len(self.lengths)} entries, for {samples.dataset_size} samples"
            )
        self.max_tokens = checks.integer("max_tokens", max_tokens, 1)
        if cost not in ("padded", "sum"):
            raise ValueError(f"cost must be 'padded' or 'sum', got {show(cost)}")
        self.cost = cost
        super().__init__(samples, steps_per_epoch)

    @classmethod
    def from_description(cls, saved: dict[str, Any], inputs: Inputs) -> "TokenBatches":
        lengths = inputs.need("lengths", not_held("the samples' lengths"))
        samples, steps = order_from(saved["samples"], inputs), inputs.get("steps_per_epoch")
        return cls(samples, lengths, saved["max_tokens"], saved["cost"], steps)

    def describe(self) -> dict[str, Any]:
        spaced = self.lengths[:: len(self.lengths) // _DIGEST_SAMPLES + 1]
        return {
            "kind": self.kind,
            "max_tokens": self.max_tokens,
            "cost": self.cost,
            "lengths": len(self.lengths),
            "lengths_digest": digest(spaced.astype(np.int64)),
            "samples": self.samples.describe(),
        }

    def _check_same_packing(self, saved: dict[str, Any], remix: bool) -> None:
        counted = saved.get("lengths")
        # Sources appended by a remix, now or earlier, bring more lengths.
        may_grow = remix or getattr(self.samples, "remixed", None) is not None
        is_grown = may_grow and type(counted) is int
        own = self.replace(lengths=self.lengths[:counted]) if is_grown else self
        own.check_same(saved, but=("samples",))

    def agreed_on(self, *, thorough: bool) -> dict[str, object]:
        fields = super().agreed_on(thorough=thorough)
        if thorough:
            lengths = self.lengths
            spacing = max(len(lengths) // _DIGEST_SAMPLES + 1, _THOROUGH_RUN)
            runs = (lengths[at : at + _THOROUGH_RUN] for at in range(0, len(lengths), spacing))
            digests = np.array([_digest_lengths(run) for run in runs], np.int64)
            fields["the digest of lengths"] = digest(digests)
        return fields

    @property
    def _budget(self) -> _core.Budget:
        return _core.Budget(self.max_tokens, self.cost == "padded")

    @property
    def window_len(self) -> int:
        return self._budget.window_len

    def pack(
        self, labels: Indices, indices: Indices, epoch: int, window: int
    ) -> tuple[Indices, list[int]]:
        lengths = self.lengths[indices]
        if lengths.dtype == np.uint64:  # so that a huge one is not reported as negative
            lengths = lengths.clip(max=MAX_SIZE)
        lengths = lengths.astype(np.int64, copy=False)
        return self._budget.pack(labels, lengths, self.samples.seed_bits, epoch, window)

    def digest(self, indices: Indices) -> int:
        return _digest_lengths(self.lengths[indices])


def _digest_lengths(lengths: NDArray[Any]) -> int:
    return _core.digest(lengths.astype(np.int64).view(np.uint64)) >> 1
