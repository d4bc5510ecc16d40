"""The default learner: a search among families of reward models, and the blend of the best."""
