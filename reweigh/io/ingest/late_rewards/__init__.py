"""Rewards that are kept apart from their decisions: in another table, or in a journal."""
