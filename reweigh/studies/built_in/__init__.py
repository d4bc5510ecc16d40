"""The studies that `reweigh study NAME` knows. Each function is told whether to be large."""

from reweigh.studies.built_in._coverage import coverage_study
from reweigh.studies.built_in._learners import classes_study, doubly_robust_study, zhan_study
from reweigh.studies.built_in._rates import margin_study, rates_study
from reweigh.studies.built_in._tradeoff import tradeoff_study
from reweigh.studies.built_in._weights import weights_study

BUILT_IN = {
    "rates": rates_study,
    "margin": margin_study,
    "weights": weights_study,
    "doubly-robust": doubly_robust_study,
    "classes": classes_study,
    "tradeoff": tradeoff_study,
    "zhan": zhan_study,
    "coverage": coverage_study,
}
