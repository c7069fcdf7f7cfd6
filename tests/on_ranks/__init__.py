"""Checks that run inside every rank of a real job. `test_on_ranks.py` launches them."""
