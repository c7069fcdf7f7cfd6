"""shardeck under torchtitan."""

from shardeck.integrations.torchtitan.loader import DataLoader

__all__ = ["DataLoader"]
