"""When two answers count as the same, for shadows, `check` and `compare`."""

USUAL_TOLERANCE = 1e-4, 1e-6
"""Relative and absolute: `compare`'s default, and a shadow's."""
