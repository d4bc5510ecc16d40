"""Users look for the learners here. They build on this package, and so live above it."""

from reweigh.learning.choosing import FiniteLearner as FiniteLearner
from reweigh.learning.choosing import NestedLearner as NestedLearner
from reweigh.learning.classifier import ClassifierLearner as ClassifierLearner
from reweigh.learning.learn import learn as learn
from reweigh.learning.regression import ForwardSplit as ForwardSplit
from reweigh.learning.regression import WeightedEstimator as WeightedEstimator
from reweigh.learning.scores import Scores as Scores
from reweigh.learning.scores import empirical_risk as empirical_risk
from reweigh.learning.softmax import SoftmaxLearner as SoftmaxLearner
from reweigh.learning.tree.learner import TreeLearner as TreeLearner
