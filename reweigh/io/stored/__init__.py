"""reweigh's own files."""
