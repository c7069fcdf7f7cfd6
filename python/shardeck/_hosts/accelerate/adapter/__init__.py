"""The helper, which takes the place of accelerate's own wrapper around a loader."""
