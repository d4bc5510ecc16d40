"""Agents: each returns its whole distribution g_t, and never samples."""

from reweigh.agents._agent import Agent
from reweigh.agents._built_in import (
    AutoAgent,
    BetaThompsonSampling,
    EpsilonGreedy,
    LinUCB,
    SquareCB,
    ThompsonSampling,
    Uniform,
)
from reweigh.agents._contract import check_agent
from reweigh.agents._deployed import Deployed

__all__ = [
    "Agent",
    "AutoAgent",
    "BetaThompsonSampling",
    "Deployed",
    "EpsilonGreedy",
    "LinUCB",
    "SquareCB",
    "ThompsonSampling",
    "Uniform",
    "check_agent",
]
