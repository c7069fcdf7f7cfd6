"""One thin torch batch sampler for each way to batch."""
