"""Megatron's data flags that shardeck does not honour. Each is refused by name."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from megatron.training import get_args
from megatron.training.config.dataset_config import dataset_family_from_type

from shardeck._base import show

_NO_CACHE = "shardeck builds no index, so there is nothing for it to tune: leave it out"
_NO_SAMPLER = "shardeck's order replaces Megatron's samplers, and shuffles every lap: leave it out"
_WHOLE = "each of shardeck's sequences has all its tokens and targets"
_FIXED_LENGTH = "shardeck gives sequences of one length, cut from tokenized documents"
_UNKNOWN = "megatron-core 0.21 has no such setting: leave it out"
_FAMILIES = {"fim": "--fim-data", "sft": "--sft", "varlen": "--use-varlen-dataset"}

# The fields of Megatron's dataset and loader settings. Each refused one has its flag and a reason.
_REFUSED = {
    "fast_cache_load": ("--dataloader-fast-cache-load", _NO_CACHE),
    "defer_npy_index_mmap": ("--dataloader-defer-npy-index-mmap", _NO_CACHE),
    "sequences_per_dataset": ("--per-dataset-sequences-path", _NO_CACHE),
    "mid_level_dataset_surplus": ("--mid-level-dataset-surplus", _NO_CACHE),
    "data_sharding": ("--no-data-sharding", _NO_SAMPLER),
    "drop_last": ("drop_last=False", "no batch of shardeck's is short"),
    "drop_last_partial_validation_sequence": ("a partial validation sequence", _WHOLE),
    "add_extra_token_to_sequence": ("add_extra_token_to_sequence=False", _WHOLE),
    "dynamic_context_parallel": ("--dynamic-context-parallel", _FIXED_LENGTH),
    "sft_mock_dataset_config_json": ("--sft-mock-dataset-config-json", _FIXED_LENGTH),
    "varlen_mock_dataset_config_json": ("--varlen-mock-dataset-config-json", _FIXED_LENGTH),
    "varlen_sbhd_validation": ("--varlen-sbhd-validation", _FIXED_LENGTH),
}
_OF_FILES = {
    "blend": "--data-path or --data-args-path",
    "blend_per_split": "--train-data-path, or another split's paths",
    "split": "--split",
    "mmap_bin_files": "--no-mmap-bin-files",
    "path_to_cache": "--data-cache-path",
    "object_storage_cache_path": "--object-storage-cache-path",
    "num_dataset_builder_threads": "--num-dataset-builder-threads",
}
_HONOURED = {
    *("random_seed", "sequence_length", "tokenizer", "allow_ambiguous_pad_tokens"),
    *("reset_position_ids", "reset_attention_mask", "eod_mask_loss", "create_attention_mask"),
    *("inter_document_masking", "full_validation", "multiple_validation_sets"),
    *("dataloader_type", "num_workers", "pin_memory", "persistent_workers"),
    # These three only pad samples that are packed for a scheduler.
    *("data_parallel_size", "sequence_parallel_size", "context_parallel_size"),
}


def check(run: Any, *, has_own_data: bool) -> None:
    """Names all that is refused at once, since each launch of a large job is slow."""
    if run.data.dataset is None:
        raise ValueError(
            "the run's configuration has no data flags: build it with "
            "pretrain_cfg_container_from_args(args, data_cfg=gpt_data_config_from_args(args))"
        )
    refused = [*_of_run(run)]
    if dataset_family_from_type(run.data.dataset_type)[0] == "gpt":
        refused += _of_fields(run.data, has_own_data)
    if refused:
        raise ValueError("\n".join(f"shardeck cannot honour {f}: {why}" for f, why in refused))
    if run.data.dataset.mock and not has_own_data:
        raise ValueError(
            "there is no data: pass --data-path, or give DatasetProvider a recipe or a function"
        )


def _of_run(run: Any) -> Iterator[tuple[str, str]]:
    args, data = get_args(), run.data.dataset
    if flag := _FAMILIES.get(dataset_family_from_type(run.data.dataset_type)[0]):
        yield flag, f"{_FIXED_LENGTH}, and changes none of their tokens"
    if args.mock_data:
        yield "--mock-data", "shardeck reads only real data"
    if run.model.transformer.sequence_packing_scheduler is not None:
        yield "--sequence-packing-scheduler", _FIXED_LENGTH
    if run.data.dataloader.dataloader_type == "cyclic":
        yield "--dataloader-type cyclic", _NO_SAMPLER
    if run.train.rampup_batch_size is not None:
        yield "--rampup-batch-size", "Megatron itself ignores it: use --step-batch-size-schedule"
    if args.phase_transition_iterations:
        cure = "resume with the new blend and DatasetProvider(remix=True)"
        yield "--phase-transition-iterations", f"it would start each source over: {cure}"
    has_mask = data.create_attention_mask or data.inter_document_masking
    if data.reset_attention_mask and not has_mask:
        cure = "use --dataloader-inter-document-masking"
        yield "--reset-attention-mask", f"no attention mask is being created: {cure}"
    if run.validation.full_validation and not run.validation.multiple_validation_sets:
        cure = "add --multiple-validation-sets"
        yield "--full-validation", f"alone, it fails in Megatron at the first evaluation: {cure}"
    if (logits := run.offline_distillation) is not None:
        flag = "--logits-load-dir" if logits.student_load else "--logits-save-dir"
        yield flag, "Megatron pairs saved logits with its own order of samples: use its own loader"
    if run.checkpoint.non_persistent_ckpt_type == "local":
        yield "--non-persistent-ckpt-type local", "a provider cannot read those: use global"


def _of_fields(data: Any, has_own_data: bool) -> Iterator[tuple[str, str]]:
    for settings in (data.dataset, data.dataloader):
        for field in dataclasses.fields(settings):
            name, value = field.name, getattr(settings, field.name)
            default = field.default
            if field.default_factory is not dataclasses.MISSING:
                default = field.default_factory()
            if name in _HONOURED or value == default:
                continue
            if name in _REFUSED:
                yield _REFUSED[name]
            elif name not in _OF_FILES:
                yield f"{name}={show(value)}", _UNKNOWN
            elif has_own_data:
                yield _OF_FILES[name], "your function or recipe opens the data, so set it there"
