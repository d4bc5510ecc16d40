"""Running a bandit, and logging the exact probability of each choice."""

from reweigh._collecting.run import collect

__all__ = ["collect"]
