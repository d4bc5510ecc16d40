"""Studies that a user lists as envs, agents and learners."""
