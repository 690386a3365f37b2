class InvalidRun(Exception):
    """Something happened that makes the figures meaningless, so none are printed."""
