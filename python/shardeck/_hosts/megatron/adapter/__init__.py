"""The dataset provider for Megatron-LM's `pretrain`."""

from shardeck._hosts.megatron.adapter.internals import check

check()  # before the other modules' imports can fail with no word of the version
