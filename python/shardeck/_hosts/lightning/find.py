"""Which of Lightning's loops is calling."""

from typing import Any

from shardeck._hosts.lightning.fit_epochs import FittingEpochs
from shardeck._hosts.lightning.host import Lightning, Prediction, Unfollowed
from shardeck._hosts.lightning.internals import FABRICS, TRAINERS, check_fabric, check_trainer
from shardeck._hosts.stack import callers


def calling() -> Lightning:
    package = next((package for package in (*TRAINERS, *FABRICS) if any(callers(package))), None)
    if package in TRAINERS:
        return FittingEpochs() if check_trainer(package) else Unfollowed()
    if package is not None:
        check_fabric(package)
    return Lightning()


def unwrap_batches(batch_sampler: Any) -> tuple[Any, Prediction | None]:
    """The batch sampler inside `Trainer.predict`'s wrapper, and that host; or itself and None."""
    if type(batch_sampler).__name__ == "_IndexBatchSamplerWrapper":
        return batch_sampler._batch_sampler, Prediction()  # noqa: SLF001 (it has no public way in)
    return batch_sampler, None
