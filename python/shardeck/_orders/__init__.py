"""Each kind of order: its parameters, their checks, and their form in saved state.

Nothing here imports torch, so the inspector can use all of it.
"""
