"""The report on a log and a policy, and its plots."""
