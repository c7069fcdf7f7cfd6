"""Token files, and the sequences that are cut from them. Nothing here imports torch."""
