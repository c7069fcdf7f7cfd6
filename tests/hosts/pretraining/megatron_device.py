"""A CPU in place of the CUDA device that Megatron insists on. None of its data, loop or checkpoint
code is replaced."""

import contextlib
import copy
from collections import defaultdict
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")


def _is_cuda(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        args = [CPU if _is_cuda(value) else value for value in args]
        kwargs = {key: CPU if _is_cuda(value) else value for key, value in (kwargs or {}).items()}
        return function(*args, **kwargs)


class _Stream:
    """Also an event: on a CPU there is never anything to wait for."""

    def _nothing(self, *args, **kwargs):
        pass

    __init__ = wait_stream = wait_event = synchronize = record = wait = _nothing


def _replace_attention():
    """Only a CUDA kernel takes documents' boundaries, or a part of a sequence.

    Under context parallelism this one sees only its own part, so the losses mean nothing.
    """
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    build, attend = DotProductAttention.__init__, DotProductAttention.forward

    def build_for_any_part(attention, config, *args, **kwargs):
        config = copy.copy(config)
        config.context_parallel_size = 1
        build(attention, config, *args, **kwargs)

    def attend_in_documents(attention, *inputs, packed_seq_params=None, **options):
        if packed_seq_params is None:
            return attend(attention, *inputs, **options)
        places = torch.arange(len(inputs[0]))
        document = torch.bucketize(places, packed_seq_params.cu_seqlens_q, right=True)
        heads_first = (each.transpose(0, 1) for each in inputs[:3])
        mask = (document[:, None] == document).tril()
        return scaled_dot_product_attention(*heads_first, mask).transpose(0, 1)

    DotProductAttention.__init__ = build_for_any_part
    DotProductAttention.forward = attend_in_documents


def install():
    """Call it in each rank, before `pretrain`."""
    from megatron.core.tensor_parallel import random
    from megatron.training import initialize, training

    dist.init_process_group("gloo")
    generator = torch.Generator()
    replacements = {
        "current_device": lambda: CPU,
        "device_count": lambda: 1,
        "get_device_capability": lambda *_: (8, 0),
        "get_device_properties": lambda *_: SimpleNamespace(major=8),
        "Stream": _Stream,
        "Event": _Stream,
        "current_stream": _Stream,
        "default_stream": _Stream,
        "stream": lambda _: contextlib.nullcontext(),
        "is_current_stream_capturing": lambda: False,
        "manual_seed": generator.manual_seed,
        "get_rng_state": lambda *_, **__: generator.get_state(),
        "set_rng_state": lambda state, *_, **__: generator.set_state(state),
        "memory_stats": lambda *_: defaultdict(int),
        **dict.fromkeys(("synchronize", "set_device", "empty_cache"), lambda *_: None),
    }
    vars(torch.cuda).update(replacements)
    random._get_cuda_rng_state = torch.cuda.get_rng_state
    random._set_cuda_rng_state = torch.cuda.set_rng_state
    training.initialize_megatron = lambda **options: initialize.initialize_megatron(
        allow_no_cuda=True, skip_dependency_compilation=True, **options
    )
    training.set_jit_fusion_options = training.warmup_training_kernels = lambda *_, **__: None
    _replace_attention()
    _OnCpu().__enter__()
