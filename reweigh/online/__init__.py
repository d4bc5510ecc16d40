"""Agents at play: collecting a log from an env, replaying one, and serving decisions."""
