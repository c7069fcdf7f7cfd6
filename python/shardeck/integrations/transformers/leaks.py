"""Whether a model lets one document reach another, in spite of the batch's boundaries."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch.distributed.tensor import DTensor

from shardeck._implicit import Model
from shardeck._sources import keeping_generators
from shardeck.integrations.transformers.collation import Form

# The length of each of the trial's documents. A row has two.
_LENGTH = 4


def leaks(trainer: Any, model: Model, form: Form, rows: int) -> bool:
    if not model.stock:
        return False
    if not model.takes("position_ids"):
        return True
    if _is_whole(trainer, model):
        # A model that cannot run the trial may still train.
        with suppress(Exception), _undisturbed(model.module, trainer.args.device):
            return _leaks_in_a_trial(trainer, model, form, rows)
    return model.seems_to_mix(form.varlen)


def _is_whole(trainer: Any, model: Model) -> bool:
    """Whether this process can run it now, with no collective."""
    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    has_peers = trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1
    is_elsewhere = any(isinstance(p, DTensor) or p.is_meta for p in model.module.parameters())
    return not (is_sharded or has_peers or is_elsewhere)


def _leaks_in_a_trial(trainer: Any, model: Model, form: Form, rows: int) -> bool:
    """Whether the last document's output has a gradient in any other's embeddings.

    That is exactly 0 in any precision, while two outputs would differ by rounding.
    """
    embedded: list[torch.Tensor] = []

    def cut(module: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    tokens = torch.arange(2 * _LENGTH)
    batch = form.batch([{"input_ids": tokens, "position_ids": tokens % _LENGTH}] * rows)
    if model.requires("labels"):
        batch["labels"] = batch["input_ids"]
    embeddings = model.stock[0].get_input_embeddings()
    with embeddings.register_forward_hook(cut), trainer.accelerator.autocast():
        outputs = model.module(**send_to_device(batch, trainer.args.device))
    last = outputs["logits"][-1, -_LENGTH:]
    (gradient,) = torch.autograd.grad(last.float().square().sum(), embedded[0])
    return bool((gradient.flatten(0, 1)[:-_LENGTH].abs() > 0).any())


@contextmanager
def _undisturbed(module: torch.nn.Module, device: torch.device) -> Iterator[None]:
    """Gradients without training: no dropout, no running statistics, and nothing compiled."""
    modes = [(each, each.training) for each in module.modules()]
    devices = [] if device.type == "cpu" else [device]
    generators = torch.random.fork_rng(devices, device_type=device.type if devices else "cuda")
    try:
        for each, _ in modes:
            each.training = False
        with (
            keeping_generators(),
            generators,
            torch.enable_grad(),
            torch.compiler.set_stance("force_eager"),
        ):
            yield
    finally:
        for each, mode in modes:
            each.training = mode
