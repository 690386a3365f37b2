"""Triton's compiled half of `triton_python_backend_utils`, which some models import directly."""

from triton_python_backend_utils import *  # noqa: F403
