"""Evaluation under the Trainer: each row once, and the loss that one process would report."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, recursively_apply, send_to_device

from shardeck._plans import FixedPlan
from shardeck.integrations.accelerate.prepared import PreparedLoader


class EvaluationLoader(PreparedLoader):
    """A loader over `WholeBatches`, which can have repeats in its last two steps."""

    #: Of the batch just yielded: its rows, if it holds a list with an entry for each.
    listed_rows: int | None = None
    is_last_step = False
    #: Whether the model takes each batch as one row.
    joins_rows = False

    @property
    def has_repeats(self) -> bool:
        replicas = self.sampler.num_replicas
        return replicas > 1 and self.total_dataset_length % (self.total_batch_size or 1) > 0

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        for batch in super().__iter__():
            plan, step = self._dealer.latest_step("the step")
            assert isinstance(plan, FixedPlan)
            rows, self.is_last_step = len(plan.batch(step)), step == plan.steps - 1
            fields = batch.values() if isinstance(batch, Mapping) else ()
            has_list = any(isinstance(field, list) and len(field) == rows for field in fields)
            self.listed_rows = rows if has_list else None
            topology, real = self._dealer.run.topology, plan.deal.rows_before_padding(step)
            if real and not topology.has_peers(plan.layout.replicas):
                # `gather_for_metrics` cuts repeats off only in what it takes for the last step.
                status = self._given_host.accelerator.gradient_state.active_dataloader
                status.end_of_dataloader, status.remainder = True, real
            yield batch


def in_rows(results: Any, shape: torch.Size) -> Any:
    """The results for a batch that was joined into one row, in the batch's own rows."""

    def cut(tensor: torch.Tensor) -> torch.Tensor:
        return tensor[0].unflatten(0, shape) if tensor.shape[:2] == (1, shape.numel()) else tensor

    return recursively_apply(cut, results)


class RealRows:
    """Gathers the current step's rows from every rank, without repeats or peers' copies.

    A model may return any number of rows for a sample, so a batch is kept or dropped whole.
    """

    def __init__(
        self, loader: EvaluationLoader, accelerator: Accelerator, args: Any, *, is_sliced: bool
    ) -> None:
        self._loader, self._accelerator = loader, accelerator
        self._as_objects, self._loss_repeats = args.eval_use_gather_object, args.eval_batch_size
        #: Whether context-parallel peers each score a slice of the sequences.
        self._is_sliced = is_sliced
        self._was_called = False

    def for_metrics(self, *args: Any, **kwargs: Any) -> Any:
        """accelerate's `gather_for_metrics`, which leaves the repeats out too."""
        self._was_called = True
        return type(self._accelerator).gather_for_metrics(self._accelerator, *args, **kwargs)

    def was_bypassed(self, output: Any) -> bool:
        """Whether an evaluation loop joined the processes' results in a way that counts repeats."""
        has_loss = any(name.endswith("_loss") for name in output.metrics or ())
        has_results = has_loss or output.predictions is not None
        return self._loader.has_repeats and has_results and not self._was_called

    def __call__(self, values: Any) -> Any:
        loader, self._was_called = self._loader, True
        # The model's step is over, and `batch_eval_metrics` is about to ask for the true end.
        if (status := self._accelerator.gradient_state.active_dataloader) is not None:
            status.end_of_dataloader = loader.is_last_step
        if isinstance(values, list) and (self._as_objects or len(values) == loader.listed_rows):
            own = send_to_device(values, "cpu") if loader.batch_num_real else []
            shares = dict(gather_object([(loader.sampler.rank, own)]))
            return [row for shard in sorted(shares) for row in shares[shard]]
        return recursively_apply(self._gather_tensor, values, error_on_other_type=True)

    def _gather_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        accelerator, loader, rows = self._accelerator, self._loader, torch.atleast_1d(tensor)
        real = loader.batch_num_real
        # The Trainer repeats a loss to its own batch size, whatever the batch's.
        could_be_loss = rows.shape == (self._loss_repeats,) and rows.is_floating_point()
        if not real or (could_be_loss and rows.allclose(rows[0], 0, 0, equal_nan=True)):
            rows = rows[:1].repeat_interleave(real, dim=0)
        own = torch.tensor([[loader.sampler.rank, len(rows)]], device=rows.device)
        shares = accelerator.gather(own).tolist()
        longest = max(count for _, count in shares)
        padded = torch.cat([rows, rows.new_zeros((longest - len(rows), *rows.shape[1:]))])
        peers: dict[int, list[torch.Tensor]] = {}
        parts = accelerator.gather(padded).unflatten(0, (len(shares), longest))
        for (shard, count), part in zip(shares, parts, strict=True):
            peers.setdefault(shard, []).append(part[:count])
        if self._is_sliced and could_be_loss:
            return torch.cat([torch.stack(peers[shard]).mean(0) for shard in sorted(peers)])
        return torch.cat([peers[shard][0] for shard in sorted(peers)])
