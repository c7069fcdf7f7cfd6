"""The public classes, as thin layers of torch over a stream."""
