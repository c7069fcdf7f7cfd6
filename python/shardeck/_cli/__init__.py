"""The `shardeck` command. It never imports torch."""
