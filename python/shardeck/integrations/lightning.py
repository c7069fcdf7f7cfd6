"""shardeck under Lightning."""

from lightning.pytorch import Callback

__all__ = ["ElasticResume"]


class ElasticResume(Callback):
    """Does nothing: the loader itself finishes an interrupted epoch, at any global batch size."""

    setup = Callback.setup
    on_load_checkpoint = Callback.on_load_checkpoint
    on_train_start = Callback.on_train_start
