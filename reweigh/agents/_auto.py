import numpy as np

from reweigh.agents._explorer import Explorer
from reweigh.agents._square_cb import explore_by_gaps
from reweigh.agents._strategies import floor_settings
from reweigh.agents.models._model import Forecast

_RATE, _OPTIMISM = 64.0, 1.2  # the second is in posterior deviations
_EVEN, _MOST_FLOORS = 4.0, 4.0


class AutoAgent(Explorer):
    """The agent to use first. It has nothing to tune.

    It takes features of any scale, text and missing values, and rewards of any kind or scale. It
    weights actions by their inverse gaps, as `SquareCB` does, over optimistic values from the
    "kernel" model.

    Args:
        n_actions: The number of actions, K.
        floor: With `floor_decay`, the share floor·t^-floor_decay of each round that is uniform.
            It is up to four times that while the rewards vary by less than a quarter of their mean.
        floor_decay: How fast that share falls.

    Examples:
        >>> agent = AutoAgent(2)
        >>> rounds = {"city": ["Rome", "Rome", "Oslo", "Oslo"] * 50, "age": [31, None] * 100}
        >>> agent.update(rounds, [0, 1, 1, 0] * 50, [20.0, 0.0, 20.0, 0.0] * 50)
        >>> agent.probabilities({"city": ["Rome"], "age": [31]}).round(1).tolist()
        [[1.0, 0.0]]
    """

    _explore = staticmethod(explore_by_gaps)

    def __init__(self, n_actions: int, *, floor: float = 1.0, floor_decay: float = 0.5) -> None:
        self.floor, self.floor_decay = floor_settings(floor, floor_decay)
        super().__init__(n_actions, 1.0, _RATE, self.floor, self.floor_decay, True)
        self._use("kernel", 1.0, None, 0)

    def _settings_for(self, forecast: Forecast) -> np.ndarray:
        # Where rewards hardly vary, exploring is cheap, and nothing else would find a rare prize.
        return self._settings * [1, np.clip(forecast.evenness / _EVEN, 1, _MOST_FLOORS), 1, 1]

    def _values(self, forecast: Forecast) -> tuple[np.ndarray, np.ndarray]:
        return forecast.centres + _OPTIMISM * forecast.deviations, forecast.deviations
