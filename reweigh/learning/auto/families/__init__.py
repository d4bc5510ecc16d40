"""The kinds of reward model that the default learner tries."""
