"""shardeck under Hugging Face accelerate."""

from shardeck._hosts.accelerate.adapter.helper import prepare

__all__ = ["prepare"]
