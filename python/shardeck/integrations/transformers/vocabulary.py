"""Tokens that a model has no embedding for, found on the CPU, before a GPU can assert."""

from typing import Any, NamedTuple

import torch

from shardeck._implicit import Model


class Bounded(NamedTuple):
    collator: Any
    size: int
    keys: tuple[str, ...]
    model: str

    def __call__(self, items: list[Any]) -> Any:
        batch = self.collator(items)
        for key in self.keys if hasattr(batch, "keys") else ():
            ids = batch.get(key)
            is_on_host = isinstance(ids, torch.Tensor) and ids.is_cpu and ids.numel() > 0
            if is_on_host and not ids.is_floating_point() and ids.long().max() >= self.size:
                raise ValueError(
                    f"{key} has token {ids.long().max():,}, but {self.model} has a vocabulary of "
                    f"{self.size:,}: tokenize with the model's own tokenizer, or call "
                    "resize_token_embeddings"
                )
        return batch


def bounded(collator: Any, model: Model, *, is_text: bool) -> Any:
    """`is_text` says that no token is a placeholder, which a model may swap before embedding."""
    if not model.stock or not (is_text or model.is_stock_text_model):
        return collator
    try:
        size = model.stock[0].get_input_embeddings().num_embeddings
    except (AttributeError, NotImplementedError):  # It reads no tokens.
        return collator
    size = max(size, getattr(model.stock[0].config, "vocab_size", None) or 0)
    keys = ("input_ids", "shift_labels", "labels") if model.is_causal else ("input_ids",)
    return Bounded(collator, size, keys, model.name)
