"""The loader for torchtitan's `Trainer`, and its parts."""
