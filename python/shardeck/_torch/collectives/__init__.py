"""The only code that communicates. It waits for other ranks only in `gather` and `verify`."""
