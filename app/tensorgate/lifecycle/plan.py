"""The rollout rule, as a pure function from what is wanted and what is there to what to do.

Availability comes first: nothing stops serving until what replaces it is ready, and files that
fail to load replace nothing.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorgate.config.model_toml import Latest
from tensorgate.lifecycle.status import State
from tensorgate.repository.wanted import VersionSpec, Wanted


@dataclass(frozen=True, slots=True)
class Actual:
    """One model's loads and labels as they are now."""

    states: Mapping[VersionSpec, State] = field(default_factory=dict)
    labels: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Plan:
    """What to load, serve and unload next for one model."""

    load: list[VersionSpec]
    serve: dict[int, VersionSpec]
    labels: dict[str, int]
    unload: list[VersionSpec]


_HELD = (State.LOADING, State.LOADED, State.SERVING)


def plan(wanted: Wanted, actual: Actual) -> Plan:
    held = {spec: state for spec, state in actual.states.items() if state in _HELD}
    serving = {spec.version: spec for spec, state in held.items() if state is State.SERVING}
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
        load=[spec for spec in targets if spec not in held],
        serve=serve,
        labels=labels,
        unload=[spec for spec in held if spec not in targets and spec not in serve.values()],
    )


def _targets(
    wanted: Wanted, actual: Actual, serving: Mapping[int, VersionSpec]
) -> list[VersionSpec]:
    """The versions that should end up serving, highest version first."""
    usable = []
    for spec in sorted(wanted.specs, key=lambda spec: -spec.version):
        if actual.states.get(spec) is not State.FAILED:
            usable.append(spec)
        elif spec.version in serving:
            usable.append(serving[spec.version])
    if isinstance(wanted.policy, Latest):
        chosen = usable[: wanted.policy.latest]
    elif isinstance(wanted.policy, list):
        chosen = [spec for spec in usable if spec.version in wanted.policy]
    else:
        chosen = usable
    if wanted.specs and not chosen:  # Nothing can replace what is serving.
        chosen = list(serving.values())
    labelled = set(wanted.labels.values()) - {spec.version for spec in chosen}
    return chosen + [spec for spec in usable if spec.version in labelled]


def absent_versions(wanted: Wanted) -> list[int]:
    """Versions that the policy or a label names, and that have no folder."""
    named = {*wanted.labels.values(), *(wanted.policy if isinstance(wanted.policy, list) else ())}
    return sorted(named - {spec.version for spec in wanted.specs})
