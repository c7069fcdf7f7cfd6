"""DeepSpeed on CPUs, for many runs in one process."""

import os

import deepspeed
from accelerate import DistributedType, PartialState
from deepspeed.runtime.sequence_parallel import parallel_state_sp
from deepspeed.utils import groups
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

# An optional shortcut for collectives, which takes minutes to compile.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
# accelerate starts DeepSpeed only where it finds an accelerator, though both run on gloo.
PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"


def forget_parallelism():
    """DeepSpeed expects one run in a process, and keeps that run's groups in globals."""
    groups.mpu = None
    parallel_state_sp._SEQUENCE_PARALLEL_GROUP = None
    parallel_state_sp._SEQUENCE_DATA_PARALLEL_GROUP = None
    ALL_ATTENTION_FUNCTIONS["sdpa"] = sdpa_attention_forward
