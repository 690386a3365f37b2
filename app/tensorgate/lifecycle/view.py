"""What workers, and through them callers, are told about a model, as pure functions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorgate.contract import DEFAULT_SIGNATURE, Description, Signature
from tensorgate.errors import Code, LoadFailure
from tensorgate.lifecycle.plan import Actual, absent_versions, plan
from tensorgate.lifecycle.status import State, VersionStatus
from tensorgate.repository.wanted import Wanted
from tensorgate.util.text import quote, shorten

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
    """What every worker is told about one model. An empty view means that it is forgotten."""

    serving: Mapping[int, int] = field(default_factory=dict)
    """The load id of each version that takes requests."""

    labels: Mapping[str, int] = field(default_factory=dict)
    statuses: tuple[VersionStatus, ...] = ()
    aliases: frozenset[str] = frozenset()
    traffic: Mapping[int, float] = field(default_factory=dict)
    """The split in force, as percent by version. It may name versions that are not serving."""

    shadow: int | None = None
    """The version that gets copies. It answers only the callers who name it."""

    @property
    def highest(self) -> int | None:
        """The version that answers by default where there is no split."""
        return max(self.serving.keys() - {self.shadow}, default=None)


class LoadStatus(NamedTuple):
    """The state of one attempt to load a version."""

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


def rollout_warnings(
    wanted: Wanted, view: ModelView, descriptions: Mapping[int, Description]
) -> list[str]:
    """For a model whose loads have ended. `descriptions` are those of the versions it serves."""
    warnings, asked = [], wanted.rollout.shares(wanted.labels)
    if view.traffic != asked and not wanted.problem:
        shares = ", ".join(f"{share:g}% to version {x}" for x, share in view.traffic.items())
        warnings.append(
            "a version that its config needs cannot answer; until it can, the share of traffic "
            f"stays as it was: {shares}"
        )
    tried = {*(view.traffic or [view.highest]), view.shadow}
    forms = {_form(descriptions[x]): x for x in sorted(descriptions) if x in tried}
    if len(forms) > 1:
        each = "; ".join(f"version {x} {shorten(form, 300)}" for form, x in forms.items())
        warnings.append(f"a request may fit one of its versions and not another: {each}")
    return warnings


def _form(description: Description) -> str:
    """What a caller sends and gets. The inputs' order counts where they can come by position."""
    signature = description.signatures.get(DEFAULT_SIGNATURE) or Signature.of((), ())
    inputs = [f"{quote(x.name)} {x.datatype}" for x in signature.inputs.values() if not x.optional]
    outputs = sorted(map(quote, signature.default_outputs))
    inputs = inputs if signature.table else sorted(inputs)
    return f"takes {', '.join(inputs)} and gives {', '.join(outputs)}"


def statuses(wanted: Wanted, loads: Iterable[LoadStatus]) -> tuple[VersionStatus, ...]:
    """One row for each version, though it may have several loads."""
    states: dict[int, State] = {}
    failures: dict[int, LoadFailure] = {}
    for version, state, failure in sorted(loads, key=lambda x: _SHOWN_FIRST.index(x.state)):
        states.setdefault(version, state)
        if failure:
            failures[version] = failure
    for named, problem in problems(wanted).items():
        live = [number for number, state in states.items() if state not in _ENDED]
        # A problem of the whole model shows on its live versions, or else on its highest.
        affected = [named] if named is not None else live or [max(states, default=1)]
        code = Code.INVALID_ARGUMENT if named is None else Code.NOT_FOUND
        for number in affected:
            failures[number] = LoadFailure(problem, code=code)
            if number not in live:
                states[number] = State.FAILED
    return tuple(_status(x, state, failures.get(x)) for x, state in sorted(states.items()))


def when_loaded(wanted: Wanted) -> ModelView:
    """The view that these files would give if every load succeeded. Its load ids mean nothing."""
    step = plan(wanted, Actual(dict.fromkeys(wanted.specs, State.LOADED)))
    rows = statuses(wanted, [LoadStatus(x, State.SERVING, None) for x in step.serve])
    return ModelView(dict.fromkeys(step.serve, 0), step.labels, rows)


def _status(version: int, state: State, failure: LoadFailure | None) -> VersionStatus:
    if failure is None:
        return VersionStatus(version, state)
    # File names and exceptions may hold lone surrogates, which JSON writers refuse.
    reason = str(failure).encode(errors="replace").decode()
    return VersionStatus(version, state, reason, failure.code.name)
