"""Repeating a measurement over settings and seeds."""
