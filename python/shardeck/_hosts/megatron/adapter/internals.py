"""What the provider relies on in Megatron.

Most changes there would raise by themselves. These are the ones that could pass unnoticed, or that
would show only at a resume.
"""

import megatron.core

from shardeck._hosts.internals import difference

_EXPECTED = {
    "training.global_vars:get_run_config": "",
    "training.global_vars:get_train_state": "",
    "training.config.dataset_config:dataset_family_from_type": "",
    "training.training:build_train_valid_test_data_loaders": "is_distributed",
    "training.training:build_train_valid_test_data_iterators": "dataloader_type external",
    "training.training:train": "iteration consumed_train_samples iterations_to_skip",
    "training.training:evaluate": "eval_iters eval_global_batch_size eval_micro_batch_size",
    "training.checkpointing:generate_state_dict": "args project_checkpoint_policy",
    "training.argument_utils:project_checkpoint_policy": "args copy",
    "training.checkpointing:resolve_checkpoint_load_dir": "checkpoint",
    "training.checkpointing:_load_base_checkpoint": "load_dir rank0 use_megatron_fsdp",
    "training.datasets.data_samplers:_worker_init_fn": "exit_signal_handler exit_signal",
    "core.datasets.megatron_dataset:MegatronDataset.__init__": "_pad_token_id",
    "core.num_microbatches_calculator:StepBatchsizeNumMicroBatchesCalculator.__init__": "schedule",
}


def unexpected(what: str) -> str:
    return (
        f"megatron-core {megatron.core.__version__} is not as shardeck expects: {what}. Install "
        "megatron-core 0.21, or upgrade shardeck"
    )


def check() -> None:
    if what := difference("megatron", _EXPECTED):
        raise ImportError(unexpected(what))
