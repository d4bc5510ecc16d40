"""The `coverage` study."""
