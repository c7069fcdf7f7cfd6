"""One thin torch sampler for each kind of order."""
