"""Evaluation for transformers' Trainer, with the very batches that one process would see."""

from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import gather_object, recursively_apply

from shardeck._plans.base import Pass
from shardeck._plans.layout import Layout
from shardeck._run.reader import Reader
from shardeck.integrations._prepared import Prepared, PreparedLoader


class Evaluating(Prepared):
    """A loss is a mean over its batch, so no batch here mixes real rows with padding.

    The dataset is cut into runs of `batch_size`. A rank left without one gets padding alone, since
    the model may need every rank in its forward pass.
    """

    def layout(self, reader: Reader) -> Layout:
        return super().layout(reader)._replace(tail="fill")

    def batches(self, plan: Pass, batches: Iterator[list[int]]) -> Iterator[list[int]]:
        steps = enumerate(super().batches(plan, batches))
        return (batch[: plan.real_rows(step)] or batch for step, batch in steps)


class EvaluationLoader(PreparedLoader):
    """A loader whose host is `Evaluating`."""


class RealRows:
    """Gathers the current step's rows from every rank, without padding or peers' copies.

    A model may return any number of rows for a sample, so a batch is kept or dropped whole.
    """

    def __init__(
        self, loader: EvaluationLoader, accelerator: Any, *, as_objects: bool, loss_repeats: int
    ) -> None:
        self._loader, self._accelerator = loader, accelerator
        self._as_objects, self._loss_repeats = as_objects, loss_repeats

    def __call__(self, values: Any) -> Any:
        loader = self._loader
        if self._as_objects and isinstance(values, list):
            own = (loader.sampler.rank, values * bool(loader.batch_num_real))
            shares = dict(gather_object([own]))
            return [row for shard in sorted(shares) for row in shares[shard]]
        return recursively_apply(self._gather_tensor, values, error_on_other_type=True)

    def _gather_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        accelerator, loader, rows = self._accelerator, self._loader, torch.atleast_1d(tensor)
        real = loader.batch_num_real
        # The Trainer repeats a loss to the full batch size, however short the batch.
        is_loss = rows.shape == (self._loss_repeats,) and rows.is_floating_point()
        if not real or (is_loss and rows.allclose(rows[0], 0, 0, equal_nan=True)):
            rows = rows[:real]
        own = torch.tensor([[loader.sampler.rank, len(rows)]], device=rows.device)
        shares = accelerator.gather(own).tolist()
        longest = max(count for _, count in shares)
        padded = torch.cat([rows, rows.new_zeros((longest - len(rows), *rows.shape[1:]))])
        parts = accelerator.gather(padded).split(longest)
        by_shard = {shard: part[:count] for (shard, count), part in zip(shares, parts, strict=True)}
        return torch.cat([by_shard[shard] for shard in sorted(by_shard)])
