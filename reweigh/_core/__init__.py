"""Logs and policies, and how they meet."""
