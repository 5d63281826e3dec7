"""The scikit-learn estimators: they validate input, call the algorithms and hold the results."""
