"""Runs four silent failures with the stock classes, then with shardeck's, and prints both.

torchrun --nproc-per-node 2 examples/four_failures.py
"""

import contextlib
import io
import tempfile
from types import ModuleType
from typing import Any

import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import gather_object

import shardeck
import shardeck.integrations.transformers

accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)


def sharded_twice(data: ModuleType, trainers: ModuleType) -> str:
    sampler = data.DistributedSampler(range(128), num_replicas=accelerator.num_processes)
    batches = list(accelerator.prepare(data.DataLoader(range(128), batch_size=32, sampler=sampler)))
    seen = set(gather_object(torch.cat(batches).tolist()))
    return f"{len(seen)} of 128 seen, steps a rank: {len(batches)}"


def peers_disagree(data: ModuleType, trainers: ModuleType) -> str:
    sampler = data.DistributedSampler(range(8), num_replicas=1, rank=0, shuffle=False)
    loader = accelerator.prepare_data_loader(data.DataLoader(range(8), 4, sampler=sampler))
    return " | ".join(gather_object([" ".join(f"{rows[0]}-{rows[-1]}" for rows in loader)]))


def same_order_every_epoch(data: ModuleType, trainers: ModuleType) -> str:
    # torch's loader is not sharded without a DistributedSampler. shardeck's is.
    order = (
        {"shuffle": True} if data is shardeck else {"sampler": data.DistributedSampler(range(10))}
    )
    loader = data.DataLoader(range(10), batch_size=3, **order)
    return ", then ".join("".join(map(str, torch.cat(list(loader)).tolist())) for _ in range(2))


class Echo(torch.nn.Module):
    """Its loss is the mean of its inputs, so the true loss over rows 0 to 1,011 is 505.5."""

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> dict[str, Any]:
        return {"loss": input_ids.float().mean(), "logits": input_ids}


def padding_in_evaluation(data: ModuleType, trainers: ModuleType) -> str:
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(1012)[:, None]]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        arguments = transformers.Seq2SeqTrainingArguments(
            folder,
            per_device_eval_batch_size=8,
            use_cpu=True,
            ddp_backend="gloo",
            disable_tqdm=True,
            report_to="none",
        )
        metrics = trainers.Seq2SeqTrainer(
            Echo(), arguments, compute_metrics=lambda results: {"rows": len(results.predictions)}
        ).evaluate(rows)
    return f"{metrics['eval_rows']} of 1012 rows, loss {metrics['eval_loss']:.1f}"


table = [("failure", "stock", "shardeck")] + [
    (
        case.__name__.replace("_", " "),
        case(torch.utils.data, transformers),
        case(shardeck, shardeck.integrations.transformers),
    )
    for case in (sharded_twice, peers_disagree, same_order_every_epoch, padding_in_evaluation)
]
if torch.distributed.get_rank() == 0:
    print("\n".join(f"{case:24}{stock:36}{ours}" for case, stock, ours in table))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
