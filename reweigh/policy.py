"""Policies: fixed maps from a context to a distribution over actions."""

from reweigh._core.policy import LearnedPolicy, Policy

__all__ = ["LearnedPolicy", "Policy"]
