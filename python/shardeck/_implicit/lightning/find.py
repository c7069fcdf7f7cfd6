"""Which of Lightning's loops is calling."""

from typing import Any

from shardeck._implicit.lightning.fit_epochs import FittingEpochs
from shardeck._implicit.lightning.host import Lightning, Prediction
from shardeck._implicit.lightning.names import FABRICS, TRAINERS, check_names
from shardeck._implicit.stack import callers


def calling() -> Lightning:
    package = next((package for package in (*TRAINERS, *FABRICS) if any(callers(package))), None)
    if package is not None:
        check_names(package)
    return FittingEpochs() if package in TRAINERS else Lightning()


def unwrap_batches(batch_sampler: Any) -> tuple[Any, Prediction | None]:
    """The batch sampler inside `Trainer.predict`'s wrapper, and that host; or itself and None."""
    if type(batch_sampler).__name__ == "_IndexBatchSamplerWrapper":
        return batch_sampler._batch_sampler, Prediction()  # noqa: SLF001 (it has no public way in)
    return batch_sampler, None
