"""Models of the reward, given a context and an action."""
