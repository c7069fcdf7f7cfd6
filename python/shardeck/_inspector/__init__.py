"""The `shardeck` command. It imports neither torch nor the data."""
