"""Policy classes, each behind `fit(contexts, scores)`."""
