"""Shards of records. Their contents, splits, selections and manifests are those of a corpus."""

from shardeck._records.columns import column_of
from shardeck._records.opening import Shards, open_shards
