"""The parts of `TrainerMixin`."""
