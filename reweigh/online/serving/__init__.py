"""Live use, one decision at a time."""
