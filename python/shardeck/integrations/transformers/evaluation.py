"""Evaluation under the Trainer: each row once, and the loss that one process would report."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from accelerate.utils import gather_object, recursively_apply, send_to_device

from shardeck._implicit import Model
from shardeck._plans import FixedPlan
from shardeck.integrations.accelerate.prepared import PreparedLoader
from shardeck.integrations.transformers.collation import IGNORED


class EvaluationLoader(PreparedLoader):
    """A loader over `WholeBatches`, which can have repeats in its last two steps."""

    #: Of the batch just yielded: its rows, if it holds a list with an entry for each.
    listed_rows: int | None = None
    is_last_step = False
    #: Whether the model takes each batch as one row.
    joins_rows = False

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

    def __init__(self, trainer: Any, loader: EvaluationLoader) -> None:
        self._loader, self._accelerator, self._args = loader, trainer.accelerator, trainer.args
        #: Whether context-parallel peers each score a slice of the sequences.
        self._is_sliced = trainer.get_cp_size() > 1
        self._was_called = False

    def for_metrics(self, *args: Any, **kwargs: Any) -> Any:
        """accelerate's `gather_for_metrics`, which leaves the repeats out too."""
        self._was_called = True
        return type(self._accelerator).gather_for_metrics(self._accelerator, *args, **kwargs)

    def was_bypassed(self, output: Any) -> bool:
        """Whether an evaluation loop joined the processes' results in a way that counts repeats."""
        has_loss = any(name.endswith("_loss") for name in output.metrics or ())
        has_results = has_loss or output.predictions is not None
        loader = self._loader
        is_uneven = loader.total_dataset_length % (loader.total_batch_size or 1) > 0
        has_repeats = is_uneven and loader.sampler.num_replicas > 1
        return has_repeats and has_results and not self._was_called

    def __call__(self, values: Any) -> Any:
        loader, self._was_called = self._loader, True
        # The model's step is over, and `batch_eval_metrics` is about to ask for the true end.
        if (status := self._accelerator.gradient_state.active_dataloader) is not None:
            status.end_of_dataloader = loader.is_last_step
        as_objects = self._args.eval_use_gather_object
        if isinstance(values, list) and (as_objects or len(values) == loader.listed_rows):
            own = send_to_device(values, "cpu") if loader.batch_num_real else []
            shares = dict(gather_object([(loader.sampler.rank, own)]))
            return [row for shard in sorted(shares) for row in shares[shard]]
        return recursively_apply(self._gather_tensor, values, error_on_other_type=True)

    def _gather_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        accelerator, loader, rows = self._accelerator, self._loader, torch.atleast_1d(tensor)
        real = loader.batch_num_real
        # The Trainer repeats a loss to its own batch size, whatever the batch's.
        could_be_loss = rows.shape == (self._args.eval_batch_size,) and rows.is_floating_point()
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


class MeanLoss:
    """Weighs each batch of an evaluation by its targets, where the Trainer weighs it by rows."""

    def __init__(self, trainer: Any, loader: EvaluationLoader) -> None:
        model = Model(trainer)
        self._trainer, self._loader, self._step = trainer, loader, trainer.prediction_step
        # The Trainer goes by a class's name, so it misses subclasses and wrappers.
        self.shifts_labels = bool(trainer._loss_shifts_labels or model.is_causal)  # noqa: SLF001
        self._takes_targets = self.shifts_labels or model.means_shift_labels
        # CTC's loss is one of rows, though its labels are padded as tokens are.
        self._is_by_rows = any(type(each).__name__.endswith("ForCTC") for each in model.stock)
        self._steps: list[torch.Tensor] = []
        self._has_targets = False

    def step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """`prediction_step`. It counts first, since the step may slice or remove the labels."""
        rows, targets = self._loader.batch_num_real, self._targets(inputs)
        weight = torch.tensor(rows) if targets is None or not rows else targets.ne(IGNORED).sum()
        self._has_targets |= targets is not None
        results = self._step(model, inputs, *args, **kwargs)
        if (loss := results[0]) is not None:
            self._steps.append(torch.stack([loss.float().mean(), weight.float().to(loss.device)]))
        return results

    def _targets(self, inputs: Any) -> torch.Tensor | None:
        labels = inputs.get("labels") if isinstance(inputs, Mapping) else None
        if not isinstance(labels, torch.Tensor) or labels.is_floating_point() or self._is_by_rows:
            return None
        if labels.ndim != 2:
            return labels
        if self._takes_targets and "shift_labels" in inputs:
            return torch.as_tensor(inputs["shift_labels"])
        return labels[:, 1:] if self.shifts_labels else labels

    def report(self, metrics: Any, key: str) -> None:
        """Every shard has equally many peers, so their copies do not move the mean."""
        if not (self._has_targets and self._steps and key in (metrics or ())):
            return
        steps = self._trainer.accelerator.gather(torch.stack(self._steps)).cpu().double()
        steps = steps[steps[:, 1] > 0]  # The loss of a batch with no target is 0 / 0.
        if self._trainer.args.logging_nan_inf_filter:
            steps = steps[steps[:, 0].isfinite()]
        if len(steps):
            metrics[key] = (steps.prod(1).sum() / steps[:, 1].sum()).item()
