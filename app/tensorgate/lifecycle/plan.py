"""The rollout rule, as a pure function from what is wanted and what is there to what to do.

Availability comes first: nothing stops serving until what replaces it is ready, and files that
fail to load replace nothing.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field

from tensorgate.config.model_toml import Latest
from tensorgate.lifecycle.status import State
from tensorgate.repository.wanted import VersionSpec, Wanted


@dataclass(frozen=True, slots=True)
class Actual:
    """One model's loads and routing as they are now."""

    states: Mapping[VersionSpec, State] = field(default_factory=dict)
    labels: Mapping[str, int] = field(default_factory=dict)
    traffic: Mapping[int, float] = field(default_factory=dict)
    shadow: int | None = None


@dataclass(frozen=True, slots=True)
class Plan:
    """What to load, serve and unload next for one model."""

    load: list[VersionSpec]
    serve: dict[int, VersionSpec]
    labels: dict[str, int]
    unload: list[VersionSpec]
    traffic: Mapping[int, float]
    shadow: int | None


_HELD = (State.LOADING, State.LOADED, State.SERVING)
_TOO_MUCH_TO_PASS_ON = (
    50  # Percent. A new split does not begin without versions that have this much.
)


def plan(wanted: Wanted, actual: Actual) -> Plan:
    held = {spec: state for spec, state in actual.states.items() if state in _HELD}
    serving = {spec.version: spec for spec, state in held.items() if state is State.SERVING}
    if wanted.problem:
        unload = [spec for spec in held if spec not in serving.values()]
        return Plan([], serving, dict(actual.labels), unload, actual.traffic, actual.shadow)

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
    traffic, shadow = _rollout(wanted, actual, {x.version for x in targets}, set(available))
    kept |= traffic.keys() & available.keys()
    serve = {version: available[version] for version in sorted(kept)}
    return Plan(
        load=[spec for spec in targets if spec not in held],
        serve=serve,
        labels=labels,
        unload=[spec for spec in held if spec not in targets and spec not in serve.values()],
        traffic=traffic,
        shadow=shadow,
    )


def _rollout(
    wanted: Wanted, actual: Actual, targets: Set[int], available: Set[int]
) -> tuple[Mapping[int, float], int | None]:
    """The split and the shadow to route by. The old split stays until the new one can answer.

    Otherwise a canary would get the share of a version that is loading, broken or mistyped.
    """
    traffic = wanted.rollout.shares(wanted.labels)
    shadow = wanted.rollout.shadow_version(wanted.labels)
    answering = {x.version for x, state in actual.states.items() if state is State.SERVING}
    if not (answering := answering - {actual.shadow}):
        return traffic, shadow
    missing = {x: share for x, share in traffic.items() if share and x not in available}
    failed = {spec.version for spec in wanted.specs} - targets
    is_ready = missing.keys() <= failed and sum(missing.values()) < _TOO_MUCH_TO_PASS_ON
    can_answer = bool((set(traffic or available) & available) - {shadow})
    if can_answer and (is_ready or traffic == actual.traffic):
        return traffic, shadow
    before = {x: share for x, share in actual.traffic.items() if x in answering}
    before = before or {max(answering): 100}
    return before, None if shadow in before else shadow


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
    shadow = wanted.rollout.shadow_version(wanted.labels)
    others = [spec for spec in usable if spec.version != shadow]
    if isinstance(wanted.policy, Latest):
        chosen = others[: wanted.policy.latest]
    elif isinstance(wanted.policy, list):
        chosen = [spec for spec in others if spec.version in wanted.policy]
    else:
        chosen = others
    if wanted.specs and not chosen:  # Nothing can replace what is serving.
        chosen = [spec for spec in serving.values() if spec.version != shadow]
    named = wanted.named_versions - {spec.version for spec in chosen}
    return chosen + [spec for spec in usable if spec.version in named]


def absent_versions(wanted: Wanted) -> list[int]:
    """Versions that the model's config names, and that have no folder."""
    named = wanted.named_versions.union(wanted.policy if isinstance(wanted.policy, list) else ())
    return sorted(named - {spec.version for spec in wanted.specs})
