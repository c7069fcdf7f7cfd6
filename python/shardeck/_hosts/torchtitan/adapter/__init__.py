"""The loader for torchtitan's `Trainer`, and its parts."""

from shardeck._hosts.torchtitan.adapter.internals import check

# The other modules import what another torchtitan may lack, and that error would name no version.
check()
