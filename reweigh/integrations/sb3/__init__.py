"""stable-baselines3 models as loggers with exact probabilities, and as policies."""

from reweigh._support.validation import missing_extra

try:
    import stable_baselines3  # noqa: F401
except ImportError as error:
    raise missing_extra("stable-baselines3", "sb3") from error

from reweigh.integrations.sb3._callback import LogCallback
from reweigh.integrations.sb3._policy import as_policy

__all__ = ["LogCallback", "as_policy"]
