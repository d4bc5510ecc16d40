"""Agents: each returns its whole distribution g_t, and never samples."""

from reweigh.agents._agent import Agent
from reweigh.agents._auto import AutoAgent
from reweigh.agents._beta_thompson import BetaThompsonSampling
from reweigh.agents._contract import check_agent
from reweigh.agents._deployed import Deployed
from reweigh.agents._epsilon_greedy import EpsilonGreedy
from reweigh.agents._linucb import LinUCB
from reweigh.agents._square_cb import SquareCB
from reweigh.agents._thompson import ThompsonSampling
from reweigh.agents._uniform import Uniform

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
