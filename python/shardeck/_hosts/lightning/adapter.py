"""A callback that released programs pass to the Trainer."""

from lightning.pytorch import Callback


class ElasticResume(Callback):
    """Does nothing: the loader itself finishes an interrupted epoch, at any global batch size."""

    setup = Callback.setup
    on_load_checkpoint = Callback.on_load_checkpoint
    on_train_start = Callback.on_train_start
