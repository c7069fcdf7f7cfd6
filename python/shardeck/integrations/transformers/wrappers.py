"""What a class above the mixin hands to the training loop: our loader, a wrapper, or its own."""

from collections.abc import Iterator
from typing import Any

from shardeck.integrations.accelerate.prepared import PreparedLoader


def loader_inside(batches: Any) -> PreparedLoader | None:
    return next((layer for layer in _layers(batches) if isinstance(layer, PreparedLoader)), None)


def loader_to_follow(
    batches: Any, owner: str, needs_position: bool, train_sampler: object, seed_samples: bool
) -> PreparedLoader | None:
    """The loader whose position is the loop's. With None, resuming is left to the Trainer."""
    if (loader := loader_inside(batches)) is None:
        is_read = any(layer is train_sampler for layer in _layers(batches))
        if (train_sampler is not None and not is_read) or seed_samples:
            lost = "seed_samples" if seed_samples else "train_sampler"
            raise TypeError(f"{owner} makes a loader that ignores {lost}: leave that out")
    elif not hasattr(batches, "__len__") or len(batches) != len(loader):
        if needs_position:
            raise ValueError(
                f"{owner} trains on a {type(batches).__name__} of another length than shardeck's "
                "loader, so no checkpoint could resume the data: keep one batch for each of the "
                'loader\'s, or neither resume nor save, with save_strategy="no"'
            )
        return None
    return loader


def _layers(batches: Any) -> Iterator[Any]:
    """An iterable, and all that it wraps: loaders, batch samplers, samplers."""
    found, seen = [batches], {id(batches)}
    for layer in found:
        yield layer
        for value in getattr(layer, "__dict__", {}).values():
            if hasattr(type(value), "__iter__") and id(value) not in seen:
                seen.add(id(value))
                found.append(value)
