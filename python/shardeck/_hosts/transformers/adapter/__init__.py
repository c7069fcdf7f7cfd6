"""`TrainerMixin` and its parts."""
