"""Learn policies from the data that a bandit collected, and judge them with honest intervals.

Importing the package registers its Gymnasium ids. The exports are listed in `__init__.pyi`.
"""

# ruff: noqa: E402
from reweigh._support.command import prepare_process as _prepare_process

_prepare_process()

import lazy_loader as _lazy_loader

from reweigh import envs  # noqa: F401
from reweigh._support.registry import register as _register

# Imported at once, so that the function and not its module has the name.
from reweigh.collect import collect  # noqa: F401

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
# As `from reweigh import *` must not shadow a script's own `agents` or `envs`.
__all__ = [
    name
    for name in __all__
    if name not in {"agents", "envs", "evaluation", "integrations", "protocols", "studies"}
]

_register(
    {
        "write_log": "reweigh.formats.stored._log_file:write_log",
        "write_policy": "reweigh.formats.stored._policy_file:write_policy",
        "read_columns": "reweigh.formats.ingest._features:read_columns",
        "read_candidates": "reweigh.formats.ingest.offers._candidate_table:candidates_to_predict",
        "vector_env": "reweigh.envs._vector:BanditVectorEnv",
        "sb3.as_policy": "reweigh.integrations.sb3:as_policy",
        "sb3.collect_model": "reweigh.integrations.sb3._collect:collect_model",
        "sb3.shares_draws": "reweigh.integrations.sb3._collect:shares_draws",
        "replay": "reweigh._collecting.replay:replay",
        "plots": "reweigh.studies.plots._figures",
        # A policy file names its rule by what follows the dot, never by a module.
        "rule.tree": "reweigh.evaluation.learners.tree._policy:TreePolicy",
        "rule.linear": "reweigh.evaluation.learners._softmax:LinearPolicy",
        "rule.classifier": "reweigh.evaluation.learners._classifier:ClassifierPolicy",
        "rule.budgeted": "reweigh.evaluation.learners._budget:BudgetedPolicy",
        "rule.ensemble": "reweigh.evaluation.learners.auto._ensemble:EnsemblePolicy",
        "rule.pair_ensemble": "reweigh.evaluation.learners.candidates._ensemble:PairEnsemble",
        "rule.bilinear": "reweigh.evaluation.learners.candidates._softmax:BilinearRule",
    }
)
