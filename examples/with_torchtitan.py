"""A torchtitan recipe that pretrains a small Llama on a blend of two corpora.

Write the token files, then train. Run the second command again to resume, on 1, 2 or 4 GPUs:

    python examples/with_torchtitan.py
    PYTHONPATH=examples torchrun --nproc-per-node=2 -m torchtitan.train \
        --module with_torchtitan --config recipe
"""

import sysconfig
from dataclasses import dataclass, replace
from pathlib import Path

from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.components.validator import Validator
from torchtitan.config import TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.llama3 import build_model_config
from torchtitan.trainer import Trainer

import shardeck
from shardeck.integrations.torchtitan import DataLoader

SEQ_LEN = 64
END_OF_DOCUMENT = 256
#: Packages of Python's own library. Each is a corpus, and each of its paragraphs a document.
WEIGHTS = {"asyncio": 3, "email": 1}


class Bytes(BaseTokenizer):
    """torchtitan always builds a tokenizer, though token files need none."""

    @dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config: Config | None = None, tokenizer_path: str = "") -> None:
        super().__init__()

    def encode(self, text: str, add_bos: bool = False, add_eos: bool = True) -> list[int]:
        return [*[END_OF_DOCUMENT] * add_bos, *text.encode(), *[END_OF_DOCUMENT] * add_eos]

    def decode(self, tokens: list[int]) -> str:
        return bytes(token for token in tokens if token < END_OF_DOCUMENT).decode(errors="replace")

    def get_vocab_size(self) -> int:
        return END_OF_DOCUMENT + 1


def write_corpora(folder: Path) -> None:
    for name in WEIGHTS:
        files = sorted(Path(sysconfig.get_path("stdlib"), name).glob("*.py"))
        paragraphs = (text for file in files for text in file.read_text("utf-8").split("\n\n"))
        shardeck.Corpus.write(folder / name, map(Bytes().encode, paragraphs), "uint16")


def recipe(parallelism: ParallelismConfig | None = None) -> Trainer.Config:
    training_data = DataLoader.Config(
        dataset={name: f"tokens/{name}" for name in WEIGHTS},
        weights=WEIGHTS,
        split="95,5",
        part=0,
        max_num_documents=32,
    )
    parallelism = parallelism or ParallelismConfig()
    model = build_model_config("debugmodel", seq_len=SEQ_LEN, parallelism=parallelism)
    return Trainer.Config(
        dataloader=training_data,
        validator=Validator.Config(dataloader=replace(training_data, part=1), freq=4, steps=2),
        training=TrainingConfig(
            max_context_length=SEQ_LEN,
            num_tokens_per_microbatch_per_dp_rank=2 * SEQ_LEN,
            # Without this, an update grows and shrinks with the number of ranks.
            num_tokens_per_train_step=8 * SEQ_LEN,
            steps=100,
        ),
        checkpointer=CheckpointManager.Config(interval=2, last_save_model_only=False),
        model=model,
        parallelism=parallelism,
        tokenizer=Bytes.Config(),
        hf_assets_path=".",
        loss=CrossEntropyLoss.Config(global_vocab_size=model.vocab_size),
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=1e-3)]),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=2),
        ),
    )


if __name__ == "__main__":
    write_corpora(Path("tokens"))
