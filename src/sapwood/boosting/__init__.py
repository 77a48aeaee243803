"""The gradient-boosting engine."""
