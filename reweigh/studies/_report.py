"""Users look for the report and its plots here."""

from reweigh.report.log_report import write_report as write_report
from reweigh.report.plots.figures import plot_estimate as plot_estimate
from reweigh.report.plots.figures import plot_gamma as plot_gamma
from reweigh.report.plots.figures import plot_policy as plot_policy
from reweigh.report.plots.figures import plot_probabilities as plot_probabilities
from reweigh.report.plots.figures import plot_rewards as plot_rewards
from reweigh.report.plots.figures import plot_weights as plot_weights
