"""The collator of a Trainer's loader, and refusals of what no collator can mend."""

from contextlib import ExitStack, suppress
from typing import Any, Literal

import torch
from accelerate.utils import send_to_device
from torch.distributed.tensor import DTensor
from transformers.trainer_utils import RemoveColumnsCollator

from shardeck._base import changed
from shardeck._implicit import ACCEPT, Model, dealer_of, has_documents, uses_ulysses
from shardeck._sources import BOUNDARY_KEYS, keeping_generators, sequences_in
from shardeck.integrations.accelerate.prepared import PreparedLoader
from shardeck.integrations.transformers import sft
from shardeck.integrations.transformers.collation import Bounded, Form, Watched, is_stock

# The length of each of the trial's documents. A row has two.
_LENGTH = 4


def fit_collator(trainer: Any, loader: PreparedLoader, *, is_training: bool) -> None:
    model, found = Model(trainer), sequences_in(loader.dataset)
    removal = loader.collate_fn if isinstance(loader.collate_fn, RemoveColumnsCollator) else None
    collator = removal.data_collator if removal else loader.collate_fn
    kept: list[str] = []
    if found:
        collator, kept = _for_sequences(trainer, model, collator, loader, is_training)
        vars(loader).update(joins_rows=bool(collator.stacking and collator.stacking.varlen))
    # Other data may have placeholders, which a model swaps before it embeds them.
    if model.stock and (found or model.is_stock_text_model):
        collator = _bounded(collator, model)
    if removal:
        columns = [*removal.signature_columns, *kept]
        collator = changed(removal, data_collator=collator, signature_columns=columns)
    loader.collate_fn = collator


def _bounded(collator: Any, model: Model) -> Any:
    try:
        size = model.stock[0].get_input_embeddings().num_embeddings
    except (AttributeError, NotImplementedError):  # It reads no tokens.
        return collator
    size = max(size, getattr(model.stock[0].config, "vocab_size", None) or 0)
    keys = ("input_ids", "shift_labels", "labels") if model.is_causal else ("input_ids",)
    return Bounded(collator, size, keys, model.name)


def _for_sequences(
    trainer: Any, model: Model, theirs: Any, loader: PreparedLoader, is_training: bool
) -> tuple[Watched, list[str]]:
    """The collator, and the columns that it needs."""
    found, rows = sequences_in(loader.dataset), dealer_of(loader).batching.batch_size
    varlen, is_isolated = any(each.varlen for each in found), any(map(has_documents, found))
    is_trls, divider = sft.is_default_collator(theirs), _divider(trainer, is_training)
    is_one_row = rows is not None and rows <= max(trainer.args.n_gpu, 1)
    form = mixing = None
    if varlen or any(each.isolation for each in found):
        form = _form(model, varlen, divider)
    elif is_trls:  # It drops shift_labels, so it is replaced even if documents may mix.
        form = Form(varlen=False, flash=False, without_cache=False)
    if form and is_isolated:
        _check_divider(divider, model.has_flash_attention, is_one_row)
        mixing = model.mixing if _leaks(trainer, model, form, 2 - is_one_row) else None
    if sft.is_sft(trainer):
        sft.check_options(trainer.args, found, is_training=is_training)

    loss, needs_mask = _loss(trainer, model), model.requires("attention_mask")
    isolating = form if model.stock and is_isolated else None
    causal_loss = loss if model.is_causal else None
    watched = Watched(theirs, is_trls, isolating, needs_mask, mixing, causal_loss)
    kept = ["shift_labels"] if loss else []
    kept += filter(model.takes, BOUNDARY_KEYS if varlen else [])
    if sft.is_sft(trainer) or (form and (model.stock or varlen) and model.takes("position_ids")):
        kept.append("position_ids")
    if not (form and (is_trls or is_stock(theirs))) or needs_mask:
        return watched, kept
    if mixing:
        raise ValueError(mixing)
    # Evaluation joins the rows only for the model's step, so that its results have a row each.
    return watched._replace(stacking=form, keep_rows=not is_training), kept


def _loss(trainer: Any, model: Model) -> Literal["model", "smoothing", None]:
    """What reads `shift_labels`. A model takes them among its `**kwargs`."""
    if trainer.compute_loss_func is not None:
        return None
    if trainer.label_smoother is not None:
        return "smoothing" if model.means_shift_labels else None
    return "model" if trainer.model_accepts_loss_kwargs else None


def _form(model: Model, varlen: bool, divider: str | None) -> Form:
    takes_boundaries = model.takes("cu_seq_lens_q") and model.takes("position_ids")
    if varlen and divider:
        raise ValueError(f"{divider} cannot divide a batch's boundaries: leave out varlen=True")
    if varlen and model.stock and not takes_boundaries:
        raise ValueError(
            f"the forward of {type(model.module).__name__} cannot take the boundaries that "
            "varlen=True adds: give it **kwargs and pass them on, or leave out varlen=True"
        )
    flash = model.has_flash_attention
    without_cache = model.keeps_a_cache and model.takes("use_cache")
    # Other layers would raise at boundaries that nobody has asked for.
    needs_boundaries = flash and takes_boundaries and not (divider or model.has_other_layers)
    return Form(varlen, needs_boundaries, without_cache)


def _check_divider(divider: str | None, flash: bool, is_one_row: bool) -> None:
    if divider == "context parallelism" or (divider == "Ulysses" and not flash):
        raise ValueError(
            f"{divider} drops the mask that keeps documents apart, so they would attend to each "
            f"other: use Ulysses with flash attention and batches of one row, {ACCEPT}"
        )
    if divider and flash and not is_one_row:
        raise ValueError(
            f"under {divider}, flash attention finds the documents only in a batch of one row, so "
            f"they would attend to each other: use a batch size of 1 a device, {ACCEPT}"
        )


def _divider(trainer: Any, is_training: bool) -> str | None:
    """What cuts each batch up after it is collated."""
    if trainer.get_cp_size() > 1:
        return "context parallelism"
    if is_training and uses_ulysses(trainer.accelerator):
        return "Ulysses"
    return "DataParallel" if trainer.args.n_gpu > 1 else None


def _leaks(trainer: Any, model: Model, form: Form, rows: int) -> bool:
    """Whether the model lets one document reach another, in spite of the batch's boundaries."""
    if not model.stock:
        return False
    if not model.takes("position_ids"):
        return True
    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    has_peers = trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1
    is_elsewhere = any(isinstance(p, DTensor) or p.is_meta for p in model.module.parameters())
    if not (is_sharded or has_peers or is_elsewhere):  # It can run now, with no collective.
        # A model that cannot run the trial may still train.
        with suppress(Exception), ExitStack() as undo:
            _leave_no_trace(model.module, trainer.args.device, undo)
            return _leaks_in_a_trial(trainer, model, form, rows)
    return model.seems_to_mix(form.varlen)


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


def _leave_no_trace(module: torch.nn.Module, device: torch.device, undo: ExitStack) -> None:
    """Gradients without training: no dropout, no running statistics, and nothing compiled."""
    for each in module.modules():
        undo.callback(setattr, each, "training", each.training)
        each.training = False
    devices = [] if device.type == "cpu" else [device]
    kind = device.type if devices else "cuda"
    undo.enter_context(keeping_generators())
    undo.enter_context(torch.random.fork_rng(devices, device_type=kind))
    undo.enter_context(torch.enable_grad())
    undo.enter_context(torch.compiler.set_stance("force_eager"))
