"""What the checks of transformers' Trainer share."""

import torch
import torch.distributed as dist
import transformers
from support.streams import SIZE

from shardeck.integrations.transformers import Trainer


class Echo(torch.nn.Module):
    """Predicts its input. Its loss is the batch's mean index."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.trained = []

    def forward(self, input_ids, labels):
        if self.training:
            self.trained.append(input_ids[:, 0].tolist())
        return {"loss": input_ids.float().mean() + 0 * self.weight, "logits": input_ids}


def rows(n):
    return [{"input_ids": torch.tensor([i]), "labels": torch.tensor([i])} for i in range(n)]


def arguments(folder="run", **options):
    quiet = {
        "report_to": "none",
        "disable_tqdm": True,
        "logging_strategy": "no",
        "save_strategy": "no",
    }
    sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 8, "data_seed": 0}
    return transformers.Seq2SeqTrainingArguments(
        folder, use_cpu=True, ddp_backend="gloo", **quiet | sizes | options
    )


def train(cls=Trainer, resume=None, sampler=None, **options):
    model, extra = Echo(), {} if sampler is None else {"train_sampler": sampler}
    cls(model, arguments(**options), train_dataset=rows(SIZE), **extra).train(resume)
    dist.barrier()
    return model.trained


def llama(vocab_size=20):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=vocab_size, num_hidden_layers=1, use_cache=False, **sizes
        )
    )
