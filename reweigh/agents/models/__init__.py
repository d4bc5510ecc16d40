"""Online reward models, which the agents explore over."""
