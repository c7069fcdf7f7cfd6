"""A GPT under Megatron-LM's own `pretrain`, fed by shardeck. It takes Megatron's flags.

    torchrun --nproc-per-node 8 examples/with_megatron.py \
        --data-path 0.7 web 0.3 code --split 99,1,0 --seq-length 4096 ...

Only the provider differs from Megatron's pretrain_gpt.py, of which the rest is a short stand-in.
"""

from argparse import ArgumentParser
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.context_parallel import ContextParallelBatch, get_batches_on_this_cp_rank
from megatron.core.enums import ModelType
from megatron.core.utils import (
    flatten_batch_for_packed_sequences,
    get_batch_on_this_tp_rank,
    unwrap_model,
)
from megatron.training import get_run_config, pretrain
from megatron.training.argument_utils import (
    gpt_data_config_from_args,
    pretrain_cfg_container_from_args,
)
from megatron.training.arguments import parse_and_validate_args
from megatron.training.global_vars import set_run_config
from megatron.training.losses import language_model_loss

from shardeck.integrations.megatron import DatasetProvider

KEYS = (
    *("tokens", "labels", "loss_mask", "position_ids", "attention_mask"),
    *("cu_seqlens", "cu_seqlens_padded", "max_seqlen"),
)


def get_batch(batches: Iterator[Any], model: Any) -> ContextParallelBatch:
    """One tensor-parallel rank reads, and Megatron hands its peers their parts."""
    run, stage = get_run_config(), model.vp_stage
    is_first = parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage)
    is_last = parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage)
    batch = dict.fromkeys(KEYS)
    if not (is_first or is_last or run.data.has_cu_seqlens()):
        return ContextParallelBatch.from_single_layout("zigzag", batch, None)
    if (tp_rank := parallel_state.get_tensor_model_parallel_rank()) == 0:
        batch |= {key: value.cuda(non_blocking=True) for key, value in next(batches).items()}
    batch = get_batch_on_this_tp_rank(
        batch,
        has_cu_seqlens=run.data.has_cu_seqlens(),
        dynamic_cp=False,
        create_attention_mask_in_dataloader=run.data.creates_attention_mask(),
        broadcast_src_rank=parallel_state.get_tensor_model_parallel_src_rank(),
        broadcast_group=parallel_state.get_tensor_model_parallel_group(),
        cp_size=parallel_state.get_context_parallel_world_size(),
        tp_rank=tp_rank,
        micro_batch_size=(
            run.train.micro_batch_size if model.training else run.validation.eval_micro_batch_size
        ),
        seq_length=run.data.dataset.sequence_length,
        mtp_on_this_rank=False,
        pipeline_model_parallel_size=parallel_state.get_pipeline_model_parallel_world_size(),
        is_pipeline_first_stage=is_first,
        is_pipeline_last_stage=is_last,
    )
    return get_batches_on_this_cp_rank(
        flatten_batch_for_packed_sequences(batch),
        boundary_layout=model.config.attention_cp_layout,
        dynamic_cp=False,
        cp_group=parallel_state.get_context_parallel_group(),
        use_per_sequence_balancing=run.data.use_per_sequence_balancing(),
        sequence_parallel=model.config.sequence_parallel,
        tp_group=parallel_state.get_tensor_model_parallel_group(),
        tokens_per_sample=run.data.dataset.sequence_length,
    )


def forward_step(batches: Iterator[Any], model: Any) -> tuple[torch.Tensor, Callable[..., Any]]:
    part = get_batch(batches, unwrap_model(model))
    batch = part.get_batch()
    losses = model(
        batch["tokens"],
        batch["position_ids"],
        batch["attention_mask"],
        labels=batch["labels"],
        loss_mask=batch["loss_mask"],
        packed_seq_params=part.get_packed_seq_params(),
    )
    return losses, partial(language_model_loss, batch["loss_mask"])


def add_flags(parser: ArgumentParser) -> ArgumentParser:
    parser.add_argument("--remix", action="store_true", help="resume with another blend")
    parser.add_argument("--adopt", action="store_true", help="resume another loader's checkpoint")
    return parser


def main() -> None:
    args = parse_and_validate_args(add_flags)
    run = pretrain_cfg_container_from_args(args, data_cfg=gpt_data_config_from_args(args))
    set_run_config(run)
    provider = DatasetProvider(remix=args.remix, adopt=args.adopt)
    pretrain(run, provider, ModelType.encoder_or_decoder, forward_step)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
