class InvalidRun(Exception):
    """Something happened that makes the figures meaningless, so the run ends."""
