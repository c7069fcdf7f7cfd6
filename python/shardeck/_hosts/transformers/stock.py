"""transformers' stock Trainer, given a loader that accelerate has not prepared."""

import sys

from shardeck._hosts.stack import callers
from shardeck._run.reader import LoaderReader


def note_skipping(reader: LoaderReader) -> None:
    """`skip_first_batches` is replacing the loader with one that has no `set_epoch`.

    Older Trainers choose the epoch only afterwards, so a resumed epoch would have epoch 0's order.
    """
    frames = list(callers("transformers"))
    if not frames or not _is_resuming(frames[0].f_code.co_names):
        return
    epochs = (frame.f_locals.get("epoch") for frame in frames)
    if (epoch := next((epoch for epoch in epochs if isinstance(epoch, int)), None)) is None:
        raise RuntimeError(
            f"transformers {sys.modules['transformers'].__version__} does not show which epoch it "
            "resumes: use shardeck.integrations.transformers.Trainer, or prepare the loader"
        )
    reader.set_epoch(epoch)


def _is_resuming(names: tuple[str, ...]) -> bool:
    """As opposed to running a callback that skips batches for a purpose of its own."""
    return "skip_first_batches" in names
