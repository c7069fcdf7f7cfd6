"""The dataset provider for Megatron-LM's `pretrain`."""
