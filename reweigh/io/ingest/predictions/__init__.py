"""Serving a policy on a table of contexts."""
