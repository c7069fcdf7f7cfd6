"""What every layer uses: argument checks, the state format and plain data."""
