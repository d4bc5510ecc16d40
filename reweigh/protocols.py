"""The contracts that your own agents, policies, learners and reward models meet.

Nothing needs to inherit from these. They are for readers and for type checkers.
"""

from reweigh._core.lineage import Lineage, Trained
from reweigh._core.protocols import (
    AgentLike,
    CandidatesLike,
    Learner,
    PolicyLike,
    RewardModel,
    Stateful,
)

__all__ = [
    "AgentLike",
    "CandidatesLike",
    "Learner",
    "Lineage",
    "PolicyLike",
    "RewardModel",
    "Stateful",
    "Trained",
]
