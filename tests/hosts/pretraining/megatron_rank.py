"""One rank of the example under Megatron's own `pretrain`. It records what its model is given."""

import gc
import json
import multiprocessing
import os
import sys
import time
from functools import partial
from pathlib import Path

os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Megatron would compile its kernels for a minute.

import with_megatron as example
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset
from megatron.core.models.gpt import GPTModel
from megatron.training import get_run_config, get_train_state
from megatron.training.argument_utils import ArgumentGroupFactory

from hosts.pretraining import megatron_device
from shardeck.integrations.megatron import DatasetProvider

# Each launch would parse Megatron's source for the flags' help.
ArgumentGroupFactory._get_field_docstrings = lambda *_: {}


def megatrons_own(sample_counts):
    config = get_run_config().data.dataset
    return BlendedMegatronDatasetBuilder(GPTDataset, sample_counts, lambda: True, config).build()


def write(kind, value):
    line = {"kind": kind, "step": get_train_state().iteration + 1, "value": value}
    with open(f"rank{os.environ['RANK']}.jsonl", "a") as file:
        print(json.dumps(line), file=file)


def recorded(forward, stall_at):
    def recording(model, tokens, positions, mask, *, labels, loss_mask, packed_seq_params):
        if get_train_state().iteration + 1 == stall_at and model.training:
            Path(f"stalled{os.environ['RANK']}").touch()
            time.sleep(600)
        given = {"tokens": tokens, "labels": labels, "loss_mask": loss_mask}
        given["position_ids"] = positions
        if mask is not None and not mask.equal(mask.new_ones(mask.shape).triu(1)):
            given["attention_mask"] = mask  # A plain causal one is left out.
        columns = {key: rows.tolist() for key, rows in given.items() if rows is not None}
        for row in zip(*columns.values(), strict=True):
            row = dict(zip(columns, row, strict=True))
            if packed_seq_params:
                row["cu_seqlens"] = packed_seq_params.cu_seqlens_q.tolist()
                if (padded := packed_seq_params.cu_seqlens_q_padded) is not None:
                    row["cu_seqlens_padded"] = padded.tolist()
            write("training" if model.training else "evaluation", row)
        options = {"labels": labels, "loss_mask": loss_mask, "packed_seq_params": packed_seq_params}
        return forward(model, tokens, positions, mask, **options)

    return recording


def main(flags, has_own_loader=False, stall_at=None, draws_twice=False, code=None, **arguments):
    gc.freeze()  # A collection would copy every page that the fork shares.
    multiprocessing.set_start_method("fork", force=True)  # as under torchrun
    megatron_device.install()
    GPTModel.forward = recorded(GPTModel.forward, stall_at)
    example.DatasetProvider = partial(DatasetProvider, **arguments)
    if has_own_loader:
        example.DatasetProvider = lambda **options: megatrons_own
    if code is not None:  # a block of the manual
        exec(code, names := {"DatasetProvider": DatasetProvider})
        example.DatasetProvider = lambda **options: names["train_valid_test_datasets_provider"]
    if draws_twice:
        once = example.get_batch
        example.get_batch = lambda *given: once(*given) and once(*given)
    sys.argv[1:] = flags
    example.main()
