"""Learn policies from the data that a bandit collected, and judge them with honest intervals.

Importing the package registers its Gymnasium ids. The exports are listed in `__init__.pyi`.
"""

# ruff: noqa: E402
from reweigh._support.command import prepare_process as _prepare_process

_prepare_process()

import lazy_loader as _lazy_loader

from reweigh import envs  # noqa: F401

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
# As `from reweigh import *` must not shadow a script's own `agents` or `envs`.
__all__ = [
    name
    for name in __all__
    if name not in {"agents", "envs", "evaluation", "integrations", "protocols", "studies"}
]
