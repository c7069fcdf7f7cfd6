"""shardeck under Hugging Face accelerate."""

from shardeck.integrations.accelerate.helper import prepare

__all__ = ["prepare"]
