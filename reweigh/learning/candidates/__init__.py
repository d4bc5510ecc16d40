"""Learners for actions that have features: one model of a context and a candidate."""
