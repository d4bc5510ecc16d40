"""What `reweigh learn` and `reweigh run` do: from options and a log to a policy and a verdict."""
