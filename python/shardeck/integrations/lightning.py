"""shardeck under Lightning."""

from shardeck._hosts.lightning.adapter import ElasticResume

__all__ = ["ElasticResume"]
