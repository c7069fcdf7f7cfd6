"""shardeck under Hugging Face transformers."""

from shardeck.integrations.transformers.trainer import Seq2SeqTrainer, Trainer, TrainerMixin

__all__ = ["Seq2SeqTrainer", "Trainer", "TrainerMixin"]
