"""The collator of a Trainer's loader, and refusals of what no collator can mend."""

import copy
from typing import Any, Literal

from transformers.trainer_utils import RemoveColumnsCollator

from shardeck._implicit import ACCEPT, Model, dealer_of, has_documents, uses_ulysses
from shardeck._sources import BOUNDARY_KEYS, SequenceSource, sequences_in
from shardeck.integrations.accelerate.prepared import PreparedLoader
from shardeck.integrations.transformers import sft
from shardeck.integrations.transformers.collation import Form, Stacking, Watched, is_stock
from shardeck.integrations.transformers.leaks import leaks
from shardeck.integrations.transformers.vocabulary import bounded


def fit_collator(trainer: Any, loader: PreparedLoader, *, is_training: bool) -> None:
    dealer, model = dealer_of(loader), Model(trainer)
    found = sequences_in(loader.dataset)
    removal = loader.collate_fn if isinstance(loader.collate_fn, RemoveColumnsCollator) else None
    collator = removal.data_collator if removal else loader.collate_fn
    kept: list[str] = []
    if found:
        rows = dealer.batching.batch_size
        collator, kept = _for_sequences(trainer, model, collator, found, rows, is_training)
    vars(loader).update(joins_rows=isinstance(collator, Stacking) and collator.form.varlen)
    collator = bounded(collator, model, is_text=bool(found))
    if removal:
        removal = copy.copy(removal)
        removal.data_collator = collator
        removal.signature_columns = [*removal.signature_columns, *kept]
    loader.collate_fn = removal or collator


def _for_sequences(
    trainer: Any,
    model: Model,
    theirs: Any,
    found: list[SequenceSource],
    rows: int | None,
    is_training: bool,
) -> tuple[Any, list[str]]:
    """The collator, and the columns that it needs. `rows` is None if batches vary in size."""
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
        mixing = model.mixing if leaks(trainer, model, form, 2 - is_one_row) else None
    if sft.is_sft(trainer):
        sft.check_options(trainer.args, found, is_training=is_training)

    loss, needs_mask = _loss(trainer, model), model.requires("attention_mask")
    watched = Watched(
        sft.Labelled(theirs) if is_trls else theirs,
        form if model.stock and is_isolated else None,
        needs_mask,
        mixing,
        loss if model.is_causal else None,
    )
    kept = ["shift_labels"] if loss else []
    kept += filter(model.takes, BOUNDARY_KEYS if varlen else [])
    if sft.is_sft(trainer) or (form and (model.stock or varlen) and model.takes("position_ids")):
        kept.append("position_ids")
    if not (form and (is_trls or is_stock(theirs))) or needs_mask:
        return watched, kept
    if mixing:
        raise ValueError(mixing)
    # Evaluation joins the rows only for the model's step, so that its results have a row each.
    return Stacking(form, keep_rows=not is_training, otherwise=watched), kept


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
