"""Keeps samples of the inference calls on disk: recorded requests, and the prediction log."""
