"""Plumbing that knows nothing of bandits."""
