"""What workers, and through them callers, are told about a model, as pure functions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorgate.errors import Code, LoadFailure
from tensorgate.lifecycle.plan import absent_versions
from tensorgate.lifecycle.status import State, VersionStatus
from tensorgate.repository.wanted import Wanted

_ENDED = (State.RETIRED, State.FAILED)
_SHOWN_FIRST = [
    State.SERVING,
    State.LOADING,
    State.LOADED,
    State.FAILED,
    State.UNLOADING,
    State.RETIRED,
]


@dataclass(frozen=True, slots=True)
class ModelView:
    """What every worker is told about one model. Loads are known by their serial numbers."""

    serving: Mapping[int, int] = field(default_factory=dict)
    labels: Mapping[str, int] = field(default_factory=dict)
    statuses: tuple[VersionStatus, ...] = ()


class LoadStatus(NamedTuple):
    version: int
    state: State
    failure: LoadFailure | None


def problems(wanted: Wanted) -> dict[int | None, str]:
    """What is wrong with the model's files, by the version that it concerns."""
    if wanted.problem:
        return {None: wanted.problem}
    return {
        version: f"version {version} is named in the model's config, but has no folder"
        for version in absent_versions(wanted)
    }


def statuses(wanted: Wanted, specs: Iterable[LoadStatus]) -> tuple[VersionStatus, ...]:
    """One row for each version, though it may have several loads."""
    states: dict[int, State] = {}
    failures: dict[int, LoadFailure] = {}
    for spec in sorted(specs, key=lambda x: _SHOWN_FIRST.index(x.state)):
        states.setdefault(spec.version, spec.state)
        if spec.failure:
            failures[spec.version] = spec.failure
    for version, problem in problems(wanted).items():
        live = [number for number, state in states.items() if state not in _ENDED]
        for number in [version] if version is not None else live or [max(states, default=1)]:
            failures[number] = LoadFailure(
                problem, code=Code.INVALID_ARGUMENT if version is None else Code.NOT_FOUND
            )
            if number not in live:
                states[number] = State.FAILED
    return tuple(_status(x, state, failures.get(x)) for x, state in sorted(states.items()))


def _status(version: int, state: State, failure: LoadFailure | None) -> VersionStatus:
    if failure is None:
        return VersionStatus(version, state)
    # File names and exceptions may hold lone surrogates, which JSON writers refuse.
    reason = str(failure).encode(errors="replace").decode()
    return VersionStatus(version, state, reason, failure.code.name)
