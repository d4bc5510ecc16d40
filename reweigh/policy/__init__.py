"""Policies: fixed maps from a context and an offer to a distribution over actions."""
