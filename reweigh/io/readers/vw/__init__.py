"""Vowpal Wabbit's formats."""
