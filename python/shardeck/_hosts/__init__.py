"""Noticing the framework that is calling us.

Frameworks offer no way to say "this is already sharded", and tell a sampler neither their topology
nor their progress. These modules look up the call stack for it. They import no framework, and do
nothing unless theirs is loaded.
"""
