"""The only code that communicates, and only when the user calls it by name.

A rank that finds a fault of its own does not raise at once, which would leave the others waiting.
It reports the fault in the first exchange, and then all ranks raise together.
"""
