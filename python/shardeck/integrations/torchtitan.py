"""shardeck under torchtitan."""

from shardeck._hosts.torchtitan.adapter.loader import DataLoader

__all__ = ["DataLoader"]
