"""Learning and judging policies from a log. Nothing here knows of envs or agents."""

import lazy_loader as _lazy_loader

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
