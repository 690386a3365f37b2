"""The states of a version, and how the status routes see them.

A load is one attempt to serve a version's files. It is loaded and warmed up, waits until the plan
gives it traffic, and drains before it unloads. Nothing leads out of FAILED or RETIRED: other
files, or a request to load, make a new load.
"""

import enum
from dataclasses import dataclass


class State(enum.Enum):
    """How far one load of a version has come."""

    LOADING = "loading"
    LOADED = "loaded"
    SERVING = "serving"
    UNLOADING = "unloading"
    RETIRED = "retired"
    FAILED = "failed"


TRANSITIONS: dict[State, set[State]] = {
    State.LOADING: {State.LOADED, State.FAILED, State.UNLOADING},
    State.LOADED: {State.SERVING, State.FAILED, State.UNLOADING},
    State.SERVING: {State.FAILED, State.UNLOADING},
    State.UNLOADING: {State.RETIRED},
    State.RETIRED: set(),
    State.FAILED: set(),
}


@dataclass(frozen=True, slots=True)
class VersionStatus:
    """One version's row in the status routes.

    A SERVING version has a `reason` when the files that should replace it do not load.
    """

    version: int
    state: State
    reason: str = ""
    code: str = "UNKNOWN"
