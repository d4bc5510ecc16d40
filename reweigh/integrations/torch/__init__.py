"""Your own PyTorch module as a policy class, trained by ISWERM."""

from reweigh._support.validation import missing_extra

try:
    import torch  # noqa: I001, F401
    import onnxscript  # noqa: F401
except ImportError as error:
    raise missing_extra(error.name or "PyTorch", "torch") from error

from reweigh.integrations.torch._learner import TorchLearner

__all__ = ["TorchLearner"]
