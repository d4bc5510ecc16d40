"""The record of a bandit's rounds."""

from reweigh._core.log import BanditLog

__all__ = ["BanditLog"]
