"""Importance weights, and what `check` and `evaluate` both count of them."""
