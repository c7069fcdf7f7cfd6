"""Tiny models, trained for a step on two corpora that differ only in their first document."""

import copy
import sys
from itertools import pairwise
from types import ModuleType

import tokenizers
import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention
from transformers import modeling_flash_attention_utils as flash_utils

from shardeck import Corpus, Sequences
from shardeck.integrations.transformers import Trainer

EOS, SEQ_LEN = 31, 8
FIRSTS = ([1, 2, 3, EOS], [7, 8, 9, EOS])
REST = [[4, 5, 6, 4, EOS], [10, 11, EOS], [12, 13, 14, 15, 16, 17, EOS], [18, 19, 20, 21, 22, EOS]]
#: Where the documents start in the three rows laid end to end, and where the last ends.
OFFSETS = [0, 4, 8, 9, 12, 16, 19, 24]


def sequences(folder, first=0, **options):
    corpus = Corpus.write(folder / f"corpus{first}", [FIRSTS[first], *REST], "uint8")
    return Sequences(corpus, SEQ_LEN, **{"shuffle": False, "style": "transformers"} | options)


def tiny(family="Llama", **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5}
    config = getattr(transformers, f"{family}Config")(vocab_size=32, **sizes | options)
    return transformers.AutoModelForCausalLM.from_config(config)


def tokenizer(pad_token="31"):
    words = tokenizers.models.WordLevel({str(token): token for token in range(32)}, "0")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="31", pad_token=pad_token
    )


def trainer_of(model, data, folder, rows=3, cls=Trainer, settings=(), **options):
    quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
    sizes = {"per_device_train_batch_size": rows, "per_device_eval_batch_size": rows}
    still = {"max_steps": 1, "learning_rate": 0, "train_sampling_strategy": "sequential"}
    arguments = transformers.TrainingArguments(folder, **quiet | sizes | still | dict(settings))
    return cls(model, arguments, train_dataset=data, **options)


def trained(trainer):
    """The first step's logits, one row a token, and its loss."""
    logits = []

    def note(module, inputs, output):
        if module.training:
            logits.append(output.detach().flatten(0, 1))

    with trainer.model.get_output_embeddings().register_forward_hook(note):
        loss = trainer.train().training_loss
    return logits[0], loss


def leak(model, folder, data=(), **options):
    """How far a change in the first document moves any other's logits, in a step of training."""
    one, other = (
        trained(
            trainer_of(copy.deepcopy(model), sequences(folder, at, **dict(data)), folder, **options)
        )[0]
        for at in range(2)
    )
    assert (one - other)[:4].abs().max() > 0.01
    return (one - other)[4:].abs().max().item()


def install_flash_kernels(monkeypatch):
    """Kernels for a CPU, where transformers looks for flash attention's. Returns their calls."""
    calls = []

    def attend(q, k, v):
        heads_first = (each.transpose(-2, -3) for each in (q, k, v))
        return scaled_dot_product_attention(*heads_first, is_causal=True).transpose(-2, -3)

    def dense(q, k, v, causal, softmax_scale):
        calls.append(None)
        return attend(q, k, v)

    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **_):
        assert (cu_seqlens_q.dtype, max_seqlen_q) == (torch.int32, max_seqlen_k)
        assert torch.equal(cu_seqlens_q, cu_seqlens_k)
        calls.append((cu_seqlens_q.tolist(), int(max_seqlen_q)))
        return torch.cat([attend(q[a:b], k[a:b], v[a:b]) for a, b in pairwise(calls[-1][0])])

    kernels = ModuleType("flash_attn_interface")
    kernels.flash_attn_func, kernels.flash_attn_varlen_func = dense, varlen
    kernels.flash_attn_with_kvcache = None
    monkeypatch.setitem(sys.modules, kernels.__name__, kernels)
    monkeypatch.setattr(flash_utils, "_loaded_implementation", None)
    return calls


def with_flash(model):
    # Set directly, since the model's constructor would ask for a GPU.
    model.config._attn_implementation_internal = "flash_attention_3"
    return model
