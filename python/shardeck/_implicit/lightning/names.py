"""Lightning's packages, and the functions that are recognised by name on the call stack."""

from functools import cache
from pkgutil import resolve_name

from shardeck._implicit.versions import version_of

PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
TRAINERS = ("lightning.pytorch", "pytorch_lightning")
FABRICS = ("lightning.fabric", "lightning_fabric")

_IN_TRAINER = (
    "trainer.trainer:Trainer._run",
    "loops.fit_loop:_FitLoop.setup_data",
    "loops.fit_loop:_FitLoop.on_advance_start",
    "loops.fit_loop:_FitLoop.on_save_checkpoint",
    "loops.fetchers:_DataFetcher.__next__",
    "utilities.data:has_len_all_ranks",
    "overrides.distributed:_IndexBatchSamplerWrapper",
)
_IN_FABRIC = ("fabric:Fabric._requires_distributed_sampler", "utilities.data:_set_sampler_epoch")


@cache
def check_names(package: str) -> None:
    """After a rename, the stack would look as if Lightning were not calling."""
    for name in _IN_TRAINER if package in TRAINERS else _IN_FABRIC:
        try:
            resolve_name(f"{package}.{name}")
        except (ImportError, AttributeError):
            raise RuntimeError(
                f"{version_of(package)} has no {name}, so shardeck cannot follow its loops: "
                "install lightning 2.6, or upgrade shardeck"
            ) from None
