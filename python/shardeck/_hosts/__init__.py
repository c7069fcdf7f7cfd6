"""A folder for each framework: what notices it, and in `adapter` what a user imports for it.

Frameworks offer no way to say "this is already sharded", and tell a sampler neither their topology
nor their progress. So these modules look up the call stack. Only an adapter imports its framework.
"""
