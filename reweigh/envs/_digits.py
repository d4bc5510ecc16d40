from reweigh.envs._bandit_env import drawn_in_bulk
from reweigh.envs._table import TableEnv


@drawn_in_bulk
class DigitsEnv(TableEnv):
    """The 1,797 handwritten digits bundled with scikit-learn, as 64 pixels from 0 to 16.

    They are the work of E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository.
    """

    def __init__(self, *, holdout: float = 0.25, noise: float = 0.0, problem_seed: int = 0) -> None:
        from sklearn.datasets import load_digits

        digits = load_digits()
        super().__init__(
            digits.data,
            digits.target,
            holdout=holdout,
            noise=noise,
            feature_names=digits.feature_names,
            problem_seed=problem_seed,
        )


make_vector = DigitsEnv.vector
