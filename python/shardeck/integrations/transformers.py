"""shardeck under Hugging Face transformers."""

from shardeck._hosts.transformers.adapter.trainer import Seq2SeqTrainer, Trainer, TrainerMixin

__all__ = ["Seq2SeqTrainer", "Trainer", "TrainerMixin"]
