"""Jobs of the example. Each rank is forked from a process that has imported Megatron."""

import importlib
import multiprocessing
import os
import re
import shlex
import sys
from contextlib import contextmanager
from pathlib import Path

from support.pages import blocks_of
from support.processes import ROOT, environment, free_port, kill, logs, wait

from hosts.pretraining.records import Record

SEQ_LEN, GLOBAL_BATCH, STEPS, SEED = 16, 8, 8, 1234
END = 4095  # the last token of the tokenizer
#: A later flag overrides an earlier one. The fused kernels are for a GPU, and the check of a
#: checkpoint's shards fails on the state of torch's own Adam.
FLAGS = f"""
    --num-layers 2 --hidden-size 16 --num-attention-heads 2 --lr 1e-2 --lr-decay-style constant
    --seq-length {SEQ_LEN} --max-position-embeddings {SEQ_LEN} --micro-batch-size 2
    --tokenizer-type NullTokenizer --vocab-size {END + 1} --hidden-dropout 0 --attention-dropout 0
    --transformer-impl local --distributed-backend gloo --use-cpu-initialization
    --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-bias-gelu-fusion
    --no-bias-dropout-fusion --no-persist-layer-norm --no-rope-fusion
    --no-ckpt-load-validate-sharding-integrity
    --no-one-logger --log-interval 1 --num-workers 0 --eval-iters 0 --eval-interval 4
"""
LENGTH = f"--global-batch-size {GLOBAL_BATCH} --train-iters {STEPS}"
_RANK = "hosts.pretraining.megatron_rank"

sys.path.append(str(ROOT / "examples"))
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload([_RANK])


class _Rank(_forks.Process):
    """With the methods of a subprocess."""

    def run(self):
        folder, settings, flags, options = self._args
        os.chdir(folder)
        os.environ |= settings
        with open(f"rank{settings['RANK']}.log", "w") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        sys.stdout.reconfigure(line_buffering=True)
        importlib.import_module("torch").set_num_threads(1)
        importlib.import_module(_RANK).main(flags, **options)

    def poll(self):
        return self.exitcode

    def wait(self):
        self.join()


def block_with(text):
    """The block of Megatron's page that holds a text."""
    (code,) = (code for _, code in blocks_of(ROOT / "docs/megatron.md") if text in code)
    return code


@contextmanager
def job(world_size, flags, folder, length=LENGTH, **options):
    for earlier in folder.glob("rank*"):
        earlier.unlink()
    shared = environment(
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=free_port(),
        WORLD_SIZE=str(world_size),
        CUDA_DEVICE_MAX_CONNECTIONS="1",
        WANDB_MODE="disabled",
    )
    flags = shlex.split(f"{FLAGS} {length} {flags}")
    settings = (shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(n)) for n in range(world_size))
    ranks = [_Rank(args=(folder, each, flags, options)) for each in settings]
    for rank in ranks:
        rank.start()
    try:
        yield ranks
    finally:
        for rank in ranks:
            kill(rank)


def train(world_size, flags, folder, warning=None, **options):
    """Unless a warning is expected, shardeck must give none."""
    with job(world_size, flags, folder, **options) as ranks:
        assert wait(ranks, timeout=200), logs(folder)
    said = re.findall("shardeck: .*", "".join(map(Path.read_text, folder.glob("rank*.log"))))
    assert warning in str(said) if warning else not said, said
    return Record(folder)


def refusal(world_size, flags, folder, **options):
    """The end of rank 0's log. Every rank must fail by itself, before its model is given a row."""
    with job(world_size, flags, folder, **options) as ranks:
        for rank in ranks:
            rank.join(200)
        assert [rank.poll() for rank in ranks] == [1] * world_size, logs(folder)
    assert not Record(folder).ranks
    return (folder / "rank0.log").read_text().rpartition("Traceback")[2]
