"""The `rates` study."""
