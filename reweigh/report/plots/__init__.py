"""Figures of logs, estimates and studies."""
