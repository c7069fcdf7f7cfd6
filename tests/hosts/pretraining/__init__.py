"""Megatron-LM and torchtitan, which `make hosts` runs in an environment of their own."""
