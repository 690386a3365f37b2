"""The states of a version, and how the status routes see them.

A load is one attempt to serve a version's files. It is loaded and warmed up, waits until the plan
gives it traffic, and drains before it unloads. Nothing leads out of FAILED or RETIRED: other
files, or a request to load, make a new load.
"""

import enum
from dataclasses import dataclass, field


class State(enum.Enum):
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
    """A SERVING version has a `reason` when the files that should replace it do not load."""

    version: int
    state: State
    reason: str = ""
    code: str = "UNKNOWN"


@dataclass(slots=True)
class VersionStatistics:
    """What a serving version has done since it was loaded, over all workers."""

    name: str
    version: int
    rows: int = 0
    successes: int = 0
    failures: int = 0
    queue_s: float = 0
    model_s: float = 0
    failure_s: float = 0
    last_ms: int = 0
    """When it last answered, since the epoch."""

    batches: dict[int, tuple[int, float]] = field(default_factory=dict)
    """Calls and their seconds, by batch size."""

    @property
    def calls(self) -> int:
        return sum(count for count, _ in self.batches.values())
