"""The methods of `evaluate`, each behind the `Estimator` protocol."""
