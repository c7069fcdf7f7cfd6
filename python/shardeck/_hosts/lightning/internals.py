"""What the hosts rely on in Lightning's Trainer and in Fabric, checked once each."""

from functools import cache

from shardeck._base.checks import warn
from shardeck._hosts.internals import difference, is_at_least, version_of

PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")
TRAINERS = ("lightning.pytorch", "pytorch_lightning")
FABRICS = ("lightning.fabric", "lightning_fabric")

_TRAINER = {
    "trainer.trainer:Trainer._run": "strategy",
    "strategies.ddp:DDPStrategy.distributed_sampler_kwargs": "num_replicas rank",
    "trainer.connectors.data_connector:_DataConnector._requires_distributed_sampler": (
        "sampler DistributedSampler"
    ),
    "overrides.distributed:_IndexBatchSamplerWrapper.__init__": "_batch_sampler",
}
_FIT_LOOP = {
    "loops.fit_loop:_FitLoop.__init__": (
        "epoch_loop epoch_progress max_batches _combined_loader _combined_loader_states_to_load "
        "_data_fetcher"
    ),
    "loops.fit_loop:_FitLoop.setup_data": "len _load_combined_loader_states",
    "loops.fit_loop:_FitLoop.on_advance_start": "_set_sampler_epoch",
    "loops.fit_loop:_FitLoop.on_save_checkpoint": "combined_loader _state_dicts",
    "loops.fit_loop:_FitLoop._load_combined_loader_states": "_load_state_dicts",
    "loops.training_epoch_loop:_TrainingEpochLoop.advance": (
        "batch_progress is_last_batch increment_ready increment_processed increment_completed"
    ),
    "loops.progress:_ReadyCompletedTracker.reset": "ready completed",
    "loops.progress:_ProcessedTracker.reset": "processed",
    "loops.progress:_Progress.increment_ready": "current total",
    "loops.fetchers:_DataFetcher.__next__": "next fetched",
    "loops.evaluation_loop:_EvaluationLoop.setup_data": "len",
    "utilities.combined_loader:CombinedLoader.__init__": "_mode",
    "utilities.combined_loader:CombinedLoader._state_dicts": "flattened state_dict",
}
_FABRIC = {
    "fabric:Fabric._requires_distributed_sampler": (
        "distributed_sampler_kwargs sampler DistributedSampler"
    ),
    "wrappers:_FabricDataLoader.__init__": "_dataloader",
    "wrappers:_FabricDataLoader.__iter__": "_set_sampler_epoch",
    "utilities.data:_set_sampler_epoch": "set_epoch",
}
_SINCE_2_5 = {
    "loops.training_epoch_loop:_TrainingEpochLoop.reset": "restarted_on_train_batch_end",
}


@cache
def check_trainer(package: str) -> bool:
    """Whether the fit loop can be followed. It only warns: plain data parallelism still works."""
    in_loop = difference(package, _FIT_LOOP | (_SINCE_2_5 if is_at_least(package, 2, 5) else {}))
    if problem := in_loop or difference(package, _TRAINER):
        _warn(package, problem, "resume only between epochs")
    return in_loop is None


@cache
def check_fabric(package: str) -> None:
    if problem := difference(package, _FABRIC):
        _warn(package, problem, "call loader.set_epoch before each epoch")


def _warn(package: str, problem: str, advice: str) -> None:
    warn(
        f"{version_of(package)} is not as shardeck expects ({problem}), so shardeck may miss its "
        "topology or its place in the run. Install lightning 2.6; or give the loader group= (or "
        f"num_replicas and rank), pass use_distributed_sampler=False, and {advice}"
    )
