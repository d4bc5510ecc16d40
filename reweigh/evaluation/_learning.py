"""Users look for the learners here. They build on this package, and so live above it."""

from reweigh.learning import __getattr__  # noqa: F401
