"""The rollout rule, as a pure function from what is wanted and what is there to what to do.

Availability comes first: nothing stops serving until what replaces it is ready, and files that
fail to load replace nothing.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorgate.config.model_toml import Latest
from tensorgate.lifecycle.status import State
from tensorgate.repository.wanted import Load, Wanted


@dataclass(frozen=True, slots=True)
class Actual:
    states: Mapping[Load, State] = field(default_factory=dict)
    labels: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Plan:
    load: list[Load]
    serve: dict[int, Load]
    labels: dict[str, int]
    unload: list[Load]


_HELD = (State.LOADING, State.LOADED, State.SERVING)


def plan(wanted: Wanted, actual: Actual) -> Plan:
    held = {load: state for load, state in actual.states.items() if state in _HELD}
    serving = {load.version: load for load, state in held.items() if state is State.SERVING}
    if wanted.problem:
        return Plan(
            [], serving, dict(actual.labels), [x for x in held if x not in serving.values()]
        )

    targets = _targets(wanted, actual, serving)
    ready = {x.version: x for x in targets if held.get(x) in (State.LOADED, State.SERVING)}
    # A label stays where it is until its new version can answer.
    available = serving | ready
    labels = {
        label: version if version in available else actual.labels[label]
        for label, version in wanted.labels.items()
        if version in available or actual.labels.get(label) in available
    }
    kept = set(ready) | set(labels.values()) if len(ready) == len(targets) else set(available)
    serve = {version: available[version] for version in sorted(kept)}
    return Plan(
        load=[load for load in targets if load not in held],
        serve=serve,
        labels=labels,
        unload=[load for load in held if load not in targets and load not in serve.values()],
    )


def _targets(wanted: Wanted, actual: Actual, serving: Mapping[int, Load]) -> list[Load]:
    """The loads that should end up serving, highest version first."""
    usable = []
    for load in sorted(wanted.loads, key=lambda load: -load.version):
        if actual.states.get(load) is not State.FAILED:
            usable.append(load)
        elif load.version in serving:
            usable.append(serving[load.version])
    if isinstance(wanted.policy, Latest):
        chosen = usable[: wanted.policy.latest]
    elif isinstance(wanted.policy, list):
        chosen = [load for load in usable if load.version in wanted.policy]
    else:
        chosen = usable
    if wanted.loads and not chosen:  # Nothing can replace what is serving.
        chosen = list(serving.values())
    labelled = set(wanted.labels.values()) - {load.version for load in chosen}
    return chosen + [load for load in usable if load.version in labelled]


def absent_versions(wanted: Wanted) -> list[int]:
    """Versions that the policy or a label names, and that have no folder."""
    named = {*wanted.labels.values(), *(wanted.policy if isinstance(wanted.policy, list) else ())}
    return sorted(named - {load.version for load in wanted.loads})
