"""Evaluation for transformers' Trainer, with the very batches that one process would see."""

from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import gather_object, recursively_apply

from shardeck._plans.passes import Layout, Pass
from shardeck.integrations._prepared import PreparedLoader


class EvaluationLoader(PreparedLoader):
    """A loss is a mean over its batch, so no batch here mixes real rows with padding.

    The dataset is cut into runs of `batch_size`. A rank left without one gets padding alone, since
    the model may need every rank in its forward pass.
    """

    def _layout(self) -> Layout:
        return super()._layout()._replace(tail="fill")

    def _index_batches(self, plan: Pass) -> Iterator[list[int]]:
        batches = enumerate(super()._index_batches(plan))
        return (batch[: plan.real_rows(step)] or batch for step, batch in batches)

    def _gather_real_rows(self, values: Any, *, as_objects: bool, loss_repeats: int) -> Any:
        """The current step's rows from every rank, without padding or peers' copies.

        A model may return any number of rows for a sample, so a batch is kept or dropped whole.
        """
        if as_objects and isinstance(values, list):
            shares = dict(gather_object([(self.sampler.rank, values * bool(self.batch_num_real))]))
            return [row for shard in sorted(shares) for row in shares[shard]]
        return recursively_apply(
            self._gather_tensor, values, error_on_other_type=True, loss_repeats=loss_repeats
        )

    def _gather_tensor(self, tensor: torch.Tensor, loss_repeats: int) -> torch.Tensor:
        accelerator, real, rows = self._accelerator, self.batch_num_real, torch.atleast_1d(tensor)
        # The Trainer repeats a loss to the full batch size, however short the batch.
        is_loss = rows.shape == (loss_repeats,) and rows.is_floating_point()
        if not real or (is_loss and rows.allclose(rows[0], 0, 0, equal_nan=True)):
            rows = rows[:real]
        own = torch.tensor([[self.sampler.rank, len(rows)]], device=rows.device)
        shares = accelerator.gather(own).tolist()
        longest = max(count for _, count in shares)
        padded = torch.cat([rows, rows.new_zeros((longest - len(rows), *rows.shape[1:]))])
        parts = accelerator.gather(padded).split(longest)
        by_shard = {shard: part[:count] for (shard, count), part in zip(shares, parts, strict=True)}
        return torch.cat([by_shard[shard] for shard in sorted(by_shard)])
