"""Each kind of order: its parameters, their checks, and their form in saved state.

Nothing here imports torch, so the `shardeck` command can use all of it.
"""
