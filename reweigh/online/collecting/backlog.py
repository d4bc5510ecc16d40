"""Rounds that have been played, and that the agent has yet to learn from."""

from collections import deque

from reweigh.data.rounds import Rounds


class Backlog:
    """First in, first out, in time that does not depend on how many wait."""

    def __init__(self) -> None:
        self._parts: deque[Rounds] = deque()

    def add(self, rounds: Rounds) -> None:
        if rounds.size:
            self._parts.append(Rounds(*rounds[:5]))  # without the (n, K) arrays

    def take(self, most: int) -> list[Rounds]:
        """The oldest rounds, in parts."""
        taken = []
        while most and self._parts:
            part = self._parts.popleft()
            if part.size > most:
                self._parts.appendleft(part.cut(most, part.size))
                part = part.cut(0, most)
            taken.append(part)
            most -= part.size
        return taken
