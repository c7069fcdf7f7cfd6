"""A run's moving state: where it stands, and which epoch comes next."""
