"""An agent playing an env, and the record of it."""
