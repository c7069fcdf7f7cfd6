"""shardeck under Megatron-LM."""

from shardeck.integrations.megatron.provider import DatasetProvider

__all__ = ["DatasetProvider"]
