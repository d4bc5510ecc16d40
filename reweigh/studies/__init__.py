"""Experiments, their plots and their reports."""

from reweigh.pipeline.experiment import run_experiment
from reweigh.report.figures import (
    plot_curve,
    plot_estimate,
    plot_gamma,
    plot_policy,
    plot_probabilities,
    plot_rewards,
    plot_weights,
)
from reweigh.report.log_report import write_report
from reweigh.studies._run import StudyResult, run_study

__all__ = [
    "StudyResult",
    "plot_curve",
    "plot_estimate",
    "plot_gamma",
    "plot_policy",
    "plot_probabilities",
    "plot_rewards",
    "plot_weights",
    "run_experiment",
    "run_study",
    "write_report",
]
