"""The (n, K) matrix of estimated rewards, and the risk that it defines."""
