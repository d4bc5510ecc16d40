"""The least policy, and a Ctrl-C."""

import numpy as np

import reweigh


class Always:
    def __init__(self, *chances):
        self.chances = chances

    def probabilities(self, contexts, mask=None):
        return np.tile(self.chances, (len(contexts), 1))


class Interrupt(reweigh.Callback):
    """At the first block of `every` rounds that starts no earlier than the round `start`."""

    def __init__(self, every, start=0):
        self.every, self._start = every, start

    def on_rounds(self, block):
        if block.first_round >= self._start:
            raise KeyboardInterrupt
