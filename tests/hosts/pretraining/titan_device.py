"""Stand-ins for the CUDA device and its kernels, so that torchtitan runs on a CPU.

Import this before the rest of torchtitan, which copies the device's name as it is imported.
"""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils


def nothing(*arguments):
    pass


utils.device_type = "cpu"
utils.device_module = SimpleNamespace(
    device_count=lambda: 1,
    current_device=lambda: 0,
    get_device_name=lambda device: "CPU",
    get_device_properties=lambda device: SimpleNamespace(total_memory=2**30),
    memory_stats=lambda device: {},
    set_device=nothing,
    synchronize=nothing,
    empty_cache=nothing,
    reset_peak_memory_stats=nothing,
)


def varlen_attention(query, key, value, cu_seq_q, *sizes, scale, window_size, **options):
    """Causal attention inside the documents that torchtitan found in the batch's positions."""
    assert window_size == (-1, 0)
    document = torch.bucketize(torch.arange(len(query)), cu_seq_q, right=True)
    mask = (document[:, None] == document).tril()
    heads_first = (each.transpose(0, 1).float() for each in (query, key, value))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*heads_first, mask, scale=scale, enable_gqa=True).transpose(0, 1).to(query.dtype)


def replace_kernels():
    from torchtitan.models.common.attention import attention

    attention._varlen_attn = varlen_attention
    set_factor = FSDPModule.set_gradient_divide_factor

    def set_factor_and_sum(module, factor):
        set_factor(module, factor)
        module.set_force_sum_reduction_for_comms(True)  # Only NCCL can scale as it sums.

    FSDPModule.set_gradient_divide_factor = set_factor_and_sum
    barrier = dist.barrier
    dist.barrier = lambda *arguments, device_ids=None, **options: barrier(*arguments, **options)


replace_kernels()
