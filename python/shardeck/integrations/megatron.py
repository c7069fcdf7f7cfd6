"""shardeck under Megatron-LM."""

from shardeck._hosts.megatron.adapter.provider import DatasetProvider

__all__ = ["DatasetProvider"]
