"""Units: the customers, patients or sessions that several rounds can be about."""

import numpy as np

from reweigh._core.extras import key_hashes
from reweigh._core.log import BanditLog, header_of


def unit_hashes(block: BanditLog) -> np.ndarray | None:
    """64 bits for each round's unit, if the log has units."""
    name = header_of(block).roles.unit
    return None if name is None else key_hashes(block.extras[name])
