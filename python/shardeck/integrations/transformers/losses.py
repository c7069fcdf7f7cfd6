"""The Trainer's losses, over the right targets."""

from collections.abc import Mapping
from typing import Any

import torch

from shardeck._implicit import Model
from shardeck.integrations.transformers.collation import IGNORED
from shardeck.integrations.transformers.evaluation import EvaluationLoader


def smoothing_over(trainer: Any, inputs: Any) -> tuple[Any, Any]:
    """A batch's label smoother and inputs. The stock one shifts only for classes that it knows."""
    smoother = trainer.label_smoother
    if smoother is None or trainer.compute_loss_func or "shift_labels" not in inputs:
        return smoother, inputs
    if not (model := Model(trainer)).means_shift_labels:
        return smoother, inputs
    targets = inputs["shift_labels"]
    if not model.takes("shift_labels"):
        inputs = {key: value for key, value in inputs.items() if key != "shift_labels"}

    def smoothed(outputs: Any, labels: Any, shift_labels: bool = False, **rest: Any) -> Any:
        is_next_token = labels.shape == targets.shape  # and not a class for each sequence
        return smoother(outputs, targets if is_next_token else labels, **rest)

    return smoothed, inputs


class MeanLoss:
    """Weighs each batch of an evaluation by its targets, where the Trainer weighs it by rows."""

    def __init__(self, trainer: Any, model: Model, loader: EvaluationLoader) -> None:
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
