"""A Trainer's loader over `Sequences`: its collator, and warnings of what no collator can mend."""

import copy
from typing import Any

from transformers.trainer_utils import RemoveColumnsCollator

from shardeck._base.checks import warn
from shardeck._corpus.sequences import NumpySequences
from shardeck._hosts.accelerate.adapter.prepared import PreparedLoader
from shardeck._hosts.accelerate.internals import uses_ulysses
from shardeck._hosts.transformers.adapter import sft
from shardeck._hosts.transformers.adapter.collation import Form, Stacking, Watched, is_stock
from shardeck._hosts.transformers.adapter.leaks import leaks
from shardeck._hosts.transformers.adapter.model import CAUSAL, Model
from shardeck._run.host import reader_of
from shardeck._torch.varlen import BOUNDARY_KEYS

_OR_ACCEPT = "or pass isolate_documents=False to accept that"


def fit_to_sequences(trainer: Any, loader: PreparedLoader, *, is_training: bool) -> None:
    reader = reader_of(loader)
    found = [each for each in reader.stream.fingerprints.tokens if isinstance(each, NumpySequences)]
    if not found:
        return
    model, form = Model(trainer), None
    varlen = any(each.varlen for each in found)
    if varlen or any(each.isolation for each in found):
        form = _form(trainer, model, varlen, reader.batching.batch_size, is_training)
    if sft.is_sft(trainer):
        sft.warn_of_options(trainer.args, found, is_training=is_training)
    else:  # TRL shifts smoothed labels for any model.
        _check_smoothing(trainer, model)

    removal = loader.collate_fn if isinstance(loader.collate_fn, RemoveColumnsCollator) else None
    theirs = removal.data_collator if removal else loader.collate_fn
    takes_targets = _takes_targets(trainer)
    is_trls = sft.is_default_collator(theirs)
    ours: Any = Watched(
        sft.Labelled(theirs) if is_trls else theirs,
        form if model.stock else None,
        takes_targets and model.is_causal,
    )
    kept = ["shift_labels"] if takes_targets else []
    kept += filter(model.takes, BOUNDARY_KEYS if varlen else [])
    if sft.is_sft(trainer):  # Its columns are a fixed list, and not the model's arguments.
        kept.append("position_ids")
    if is_trls:  # It drops shift_labels, so it is replaced even if documents may mix.
        form = form or Form(varlen=False, flash=False, without_cache=False)
    if form and (is_trls or is_stock(theirs)) and not model.requires("attention_mask"):
        # Evaluation joins the rows only for the model's step, so that its results have a row each.
        ours = Stacking(form, keep_rows=not is_training, otherwise=ours)
        kept += filter(model.takes, ["position_ids"] if model.stock or varlen else [])
    if removal:
        removal = copy.copy(removal)
        removal.data_collator, removal.signature_columns = ours, [*removal.signature_columns, *kept]
    loader.collate_fn = removal or ours


def wants_one_row(loader: Any) -> bool:
    """Whether an evaluation loader's batches have rows that are still to be joined."""
    collator = getattr(loader.collate_fn, "data_collator", loader.collate_fn)
    return isinstance(collator, Stacking) and collator.form.varlen


def _takes_targets(trainer: Any) -> bool:
    """Whether the model computes the loss, and takes `shift_labels` among its `**kwargs`."""
    has_own_loss = trainer.label_smoother is not None or trainer.compute_loss_func is not None
    return bool(trainer.model_accepts_loss_kwargs and not has_own_loss)


def _form(trainer: Any, model: Model, varlen: bool, rows: int | None, is_training: bool) -> Form:
    """`rows` is None if batches vary in size."""
    divider = _divider(trainer, is_training)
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
    form = Form(varlen, needs_boundaries, without_cache)
    is_one_row = rows is not None and rows <= max(trainer.args.n_gpu, 1)
    if divider == "context parallelism" or (divider == "Ulysses" and not flash):
        warn(
            f"{divider} drops the mask that keeps documents apart, so they attend to each other: "
            f"use Ulysses with flash attention and batches of one row, {_OR_ACCEPT}"
        )
    elif divider and flash and not is_one_row:
        warn(
            f"under {divider}, flash attention finds the documents only in a batch of one row, so "
            f"they attend to each other: use a batch size of 1 a device, {_OR_ACCEPT}"
        )
    # An evaluation in mid-run has the model that training has tried.
    elif (is_training or not trainer.is_in_train) and leaks(trainer, model, form, 2 - is_one_row):
        warn(
            f"{model.name} does not keep documents apart by position_ids, so each depends on those "
            "before it in its row. Convolutions and recurrent layers need varlen=True and their "
            f"GPU kernels. Otherwise use another model, {_OR_ACCEPT}"
        )
    return form


def _divider(trainer: Any, is_training: bool) -> str | None:
    """What cuts each batch up after it is collated."""
    if trainer.get_cp_size() > 1:
        return "context parallelism"
    if is_training and uses_ulysses(trainer.accelerator):
        return "Ulysses"
    return "DataParallel" if trainer.args.n_gpu > 1 else None


def _check_smoothing(trainer: Any, model: Model) -> None:
    is_smoothed = trainer.label_smoother is not None and trainer.compute_loss_func is None
    if is_smoothed and model.is_causal and model.name not in CAUSAL:
        warn(
            "label smoothing shifts the labels only for transformers' own classes, so "
            f"{model.name} would learn to copy its input: smooth in a compute_loss_func instead"
        )
