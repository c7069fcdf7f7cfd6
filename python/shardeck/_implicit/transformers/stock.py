"""A Trainer's loader that `TrainerMixin` did not build, as it reads `Sequences`."""

import math
import sys
from types import FrameType
from typing import Any

from torch.utils.data import default_collate

from shardeck._implicit.transformers.model import ACCEPT, Model, has_documents
from shardeck._sources import sequences_in

# The Trainer's methods that measure or read a loader.
_READERS = frozenset({"set_initial_training_values", "get_batch_samples", "evaluation_loop"})
_PADDING = {
    f"DataCollator{each}"
    for each in ("WithPadding", "ForLanguageModeling", "ForSeq2Seq", "ForTokenClassification")
}
_USE_OURS = "have shardeck.integrations.transformers.Trainer build the loader"


def check_stock_trainer() -> None:
    """Raises if a Trainer is calling that would spoil its batches, or the order of a saved run."""
    if (module := sys.modules.get("transformers.trainer")) is None:
        return
    frame: FrameType | None = sys._getframe()  # noqa: SLF001 (`callers` is too slow for each item)
    while frame and not (frame.f_code.co_name in _READERS and frame.f_globals is vars(module)):
        frame = frame.f_back
    if frame is None:
        return
    trainer = frame.f_locals["self"]
    methods = ("get_train_dataloader", "_get_train_sampler")
    has_stock_order = all(getattr(type(trainer), m) is getattr(module.Trainer, m) for m in methods)
    if (loader := frame.f_locals.get("dataloader")) is None:
        loader = trainer.callback_handler.train_dataloader
        if has_stock_order:
            _check_resume(trainer)
    if hasattr(loader, "collate_fn") and not vars(loader).get("_shardeck_checked"):
        vars(loader).update(_shardeck_checked=True)  # first, since the search calls this again
        try:
            _check_batches(trainer, loader)
            if has_stock_order and frame.f_code.co_name != "evaluation_loop":
                _check_rests_are_read_once(trainer, loader)
        except ValueError:
            vars(loader).update(_shardeck_checked=False)
            raise


def _check_rests_are_read_once(trainer: Any, loader: Any) -> None:
    """Its indices have no lap, so they never reach the whole laps that follow a rest."""
    if not any(each.is_rest for each in sequences_in(loader.dataset)):
        return
    args = trainer.args
    epochs = args.num_train_epochs
    if args.max_steps > 0:
        epochs = args.max_steps / max(math.ceil(len(loader) / args.gradient_accumulation_steps), 1)
    if epochs > 1:
        raise ValueError(
            f"this run has {epochs:.3g} epochs, and {type(trainer).__name__}'s loader would read "
            f"the same rest in each, where whole laps should follow it: {_USE_OURS}"
        )


def _check_resume(trainer: Any) -> None:
    if trainer.args.ignore_data_skip:  # Later checkpoints are the stock Trainer's own.
        trainer.state.stateful_callbacks.pop("shardeck", None)
    elif "shardeck" in trainer.state.stateful_callbacks:
        raise ValueError(
            "shardeck's Trainer saved this checkpoint, and the stock Trainer would go on in "
            "another order: resume with shardeck.integrations.transformers.Trainer"
        )


def _check_batches(trainer: Any, loader: Any) -> None:
    if not type(trainer).compute_loss.__module__.startswith(("transformers.", "shardeck.")):
        return  # A loss of the user's own may build its own mask.
    found = sequences_in(loader.dataset)
    model, columns = Model(trainer), getattr(loader.collate_fn, "signature_columns", None)
    collator = loader.collate_fn.data_collator if columns else loader.collate_fn
    name = getattr(collator, "__name__", type(collator).__name__)
    is_stock = getattr(collator, "__module__", "").startswith("transformers.")
    if not (found and model.stock and (is_stock or collator is default_collate)):
        return
    is_masked = any(each.has_loss_masks or each.packing or len(each.excluded) for each in found)
    uses_labels = columns or trainer.label_smoother or trainer.compute_loss_func
    if is_masked and uses_labels and name == "DataCollatorForLanguageModeling":
        raise ValueError(f"{name} makes targets of tokens that Sequences ignores: {_USE_OURS}")
    is_smoothed = trainer.label_smoother and not trainer.compute_loss_func
    if is_smoothed and model.is_causal and not model.is_known_causal:
        raise ValueError(f"label smoothing would teach {model.name} to copy its input: {_USE_OURS}")
    if not any(map(has_documents, found)):
        return
    varlen = any(each.varlen for each in found)
    rows = getattr(loader.batch_sampler, "batch_size", None) or 2
    has_several_rows = rows > max(trainer.args.n_gpu, 1) and (is_stock or not varlen)
    if model.seems_to_mix(varlen):
        raise ValueError(model.mixing)
    if name in _PADDING and "attention_mask" in collator.tokenizer.model_input_names:
        cause = f"{name} adds an attention_mask"
    elif name == "DataCollatorWithFlattening" or (columns and "position_ids" not in columns):
        cause = "the model does not get the items' position_ids"
    elif trainer.get_cp_size() > 1:
        cause = "context parallelism drops the mask"
    elif not model.has_flash_attention and model.keeps_a_cache:
        cause = "use_cache is on"
    elif model.has_flash_attention and has_several_rows:
        cause = "flash attention gets several rows"
    else:
        return
    raise ValueError(
        f"under {type(trainer).__name__}'s loader {cause}, so the documents of Sequences would "
        f"attend to each other: {_USE_OURS}, {ACCEPT}"
    )
