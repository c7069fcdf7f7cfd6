"""Variants of the example's config, run by torchtitan's own `main`, which record what they read."""

import json
import os
import sys
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from hosts.pretraining import packed_data, titan_device, titan_recipe

# isort: split
import with_torchtitan as example
from torchtitan import train, trainer
from torchtitan.components.data import (
    ConcatThenSplitPackingConfig,
    GrainDataLoader,
    IndexedJsonlSource,
    SingleDatasetConfig,
)
from torchtitan.components.data.text_datasets import TextProcessor
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.config.transform import ContextParallelTransform, apply_transforms
from torchtitan.models.common.attention import VarlenInnerAttention
from torchtitan.models.common.attention.cp_attention import UlyssesVarlenInnerAttention
from torchtitan.models.common.decoder import Decoder
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.training_engine import TrainingEngine

from shardeck.integrations.torchtitan import DataLoader

STEPS = int(os.environ["STEPS"])
#: The run stops inside this step, counted from 1, and waits to be killed.
STALL_AT = int(os.getenv("STALL_AT", "0"))


def small(seq_len=example.SEQ_LEN, **degrees):
    with patch.object(example, "SEQ_LEN", seq_len):
        config = example.recipe(ParallelismConfig(**degrees))
    del config.model.layers[2:]
    config.model.local_compile_regions = []
    config.training.mixed_precision_param = "float32"
    config.training.disable_cuda_graphs = True
    config.training.steps = STEPS
    config.metrics = MetricsProcessor.Config(
        log_freq=1, enable_wandb=False, enable_tensorboard=False
    )
    config.debug.seed, config.debug.enable_structured_logging = 0, False
    config.debug.print_config, config.debug.save_config_file = True, "config.json"
    config.comm.trace_buf_size = 0
    return config


def data_parallel():
    config = small()
    config.validator.steps = 4 // int(os.environ["WORLD_SIZE"])  # the same sequences on any ranks
    for loader in (config.dataloader, config.validator.dataloader):
        loader.storage_options = {"secret_access_key": os.environ["AWS_SECRET_ACCESS_KEY"]}
    return config


def balanced():
    config = data_parallel()
    config.training.num_tokens_per_microbatch_per_dp_rank = example.SEQ_LEN
    config.dataloader.balance = config.validator.dataloader.balance = True
    return config


def tensor_parallel():
    return small(tensor_parallel_degree=2)


def pipeline_parallel():
    return small(pipeline_parallel_degree=2, num_pp_microbatches=2)


def context_parallel():
    config = small()
    config.parallelism.context_parallel_degree = 2  # A new Config refuses this before the swap.
    kernels = {VarlenInnerAttention: UlyssesVarlenInnerAttention}
    return apply_transforms(config, [ContextParallelTransform(inner_attention_map=kernels)])


def packed():
    config = small()
    blend = partial(packed_data.blend, Path(), varlen=True)
    config.dataloader = DataLoader.Config(dataset=blend, max_num_documents=32)
    config.validator = None
    return config


def stage():
    sizes = titan_recipe.MAIN if titan_recipe.MAIN[-1] == STEPS else titan_recipe.LONG
    config = titan_recipe.as_on_the_page(small(sizes[0]), *sizes)
    config.training.num_tokens_per_microbatch_per_dp_rank = example.SEQ_LEN
    config.validator.freq = 3
    config.validator.steps = 4
    config.checkpointer.interval = 1
    return config


def stage_from_its_middle():
    config = stage()
    config.checkpointer.load_step = STEPS - 1
    return config


def with_its_own_loader():
    Path("texts.jsonl").write_text('{"text": "some words"}\n' * 1000)
    config = small()
    texts = SingleDatasetConfig(
        source=IndexedJsonlSource.Config(patterns=("texts.jsonl",)),
        processor=TextProcessor.Config(),
    )
    config.dataloader = GrainDataLoader.Config(dataset=ConcatThenSplitPackingConfig(dataset=texts))
    config.validator = None
    return config


def adopting():
    config = data_parallel()
    config.dataloader.adopt = True
    return config


def before(cls, name, observe):
    """Calls `observe` with a method's arguments, and then the method itself."""
    method = getattr(cls, name)

    def observed(*arguments, **options):
        observe(*arguments, **options)
        return method(*arguments, **options)

    setattr(cls, name, observed)


class Recorder:
    def __init__(self, has_padding):
        self.step, self.has_padding = 0, has_padding

    def write(self, kind, value):
        with open(f"rank{os.environ['RANK']}.jsonl", "a") as file:
            print(json.dumps({"kind": kind, "step": self.step, "value": value}), file=file)

    def update(self, engine, **batches):
        self.step = engine.num_completed_steps + 1
        if self.step == STALL_AT:
            Path(f"stalled{os.environ['RANK']}").touch()
            time.sleep(600)

    def inputs(self, model, inputs, **options):
        keys = ("input", "labels", "positions", *["padding_mask"] * self.has_padding)
        seq_len = options["max_context_length"]
        rows = zip(*(inputs[key].view(-1, seq_len).tolist() for key in keys), strict=True)
        for row in rows:
            self.write("training" if model.training else "validation", row)

    def loss(self, metrics, step, loss, *rest, **options):
        self.write("loss", loss)

    def validation_loss(self, metrics, loss, step):
        self.write("validation loss", loss)


if __name__ == "__main__":
    recorder = Recorder(has_padding=sys.argv[1] == "packed")
    before(TrainingEngine, "forward_backward", recorder.update)
    before(Decoder, "preprocess_inputs", recorder.inputs)
    before(MetricsProcessor, "log", recorder.loss)
    before(MetricsProcessor, "log_validation", recorder.validation_loss)
    if os.environ["WORLD_SIZE"] == "1":  # It would sleep at its end, for other ranks to finish.
        trainer.time = SimpleNamespace(perf_counter=time.perf_counter, sleep=titan_device.nothing)
    for name in sys.argv[1].split():
        sys.argv[1:] = ["--module", "__main__", "--config", name]
        train.main()
    # With its own loader too, torchtitan keeps gloo's threads past destroy_process_group, and they
    # can abort Python's exit.
    os._exit(0)
