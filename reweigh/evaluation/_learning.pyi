from reweigh.learning import *  # noqa: F403
