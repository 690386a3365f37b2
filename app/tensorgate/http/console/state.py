"""What the console reads every second. Its size does not grow with the number of models."""

import hashlib
import heapq
import os
import socket
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import version
from time import monotonic
from typing import Any

from tensorgate.api.models import ModelsApi
from tensorgate.contract import Address
from tensorgate.errors import Fault
from tensorgate.http.console.totals import Traffic
from tensorgate.lifecycle.status import State, VersionStatus
from tensorgate.lifecycle.view import ModelView
from tensorgate.telemetry import metrics

_MOST_MODELS = 100
_MOST_WARNINGS = 20
_installed_version = cache(version)


async def describe_state(models: ModelsApi, chosen: str, search: str) -> dict[str, Any]:
    """`chosen` names the model whose page is open, and `search` is part of the names to list."""
    values = await models.metrics()
    warnings = await models.warnings()
    traffic = Traffic(values, chosen)
    views = {**dict.fromkeys(models.unloaded_names(), ModelView()), **models.views}
    search = search.strip().casefold()
    matches = [name for name in views if search in name.casefold()]

    def has_failure(name: str) -> bool:
        return any(status.reason for status in views[name].statuses)

    def rank(name: str) -> tuple[object, ...]:
        """What a reader most likely looks for comes first."""
        is_asked_for = name == chosen or name.casefold() == search
        requests = traffic.models.get(name, {}).get("requests", 0)
        return not is_asked_for, not has_failure(name), -requests, not views[name].serving, name

    def position(name: str) -> tuple[object, ...]:
        """As `rank`, less what changes with each request, so that rows keep their places."""
        return not has_failure(name), not views[name].serving, name

    def summary(name: str) -> dict[str, Any]:
        return {
            "name": name,
            "versions": _versions(models, name, views[name], name == chosen),
            "traffic": traffic.models[name],
            "warning_count": len(warnings.get(name, ())),
        }

    shown = sorted(heapq.nsmallest(_MOST_MODELS, matches, key=rank), key=position)
    return {
        "version": _installed_version("tensorgate"),
        "workers": values[metrics.WORKERS, ()][0],
        "control_mode": models.settings.model_control_mode,
        "is_started": models.is_started,
        "is_ready": not models.why_not_ready(),
        "source": _source(models),
        "clock_s": monotonic(),
        "bounds_s": metrics.SECONDS,
        "traffic": traffic.whole,
        "unknown_traffic": traffic.models[""],
        "model_count": len(views),
        "serving_count": sum(bool(view.serving) for view in models.views.values()),
        "match_count": len(matches),
        "models": [summary(x) for x in shown],
        "chosen": chosen,
        "model": summary(chosen) | _rollout(views[chosen], traffic) if chosen in views else None,
        "warnings": _warnings({chosen: warnings.get(chosen, ())} if chosen else warnings),
    }


def _source(models: ModelsApi) -> str:
    """An id for this server, since a load balancer may send each poll to another replica."""
    owner = os.getppid() if models.settings.workers > 1 else os.getpid()
    return hashlib.sha256(f"{socket.gethostname()} {owner}".encode()).hexdigest()[:16]


def _versions(
    models: ModelsApi, name: str, view: ModelView, with_retired: bool
) -> list[dict[str, Any]]:
    """Highest first. A version is text, as its number may be too long for JavaScript's."""

    def row(status: VersionStatus) -> dict[str, Any]:
        number = status.version
        return {
            "version": str(number),
            "state": status.state.value,
            "reason": status.reason,
            "labels": sorted(label for label, named in view.labels.items() if named == number),
            "load_id": view.serving.get(number),
            "device": _device(models, Address(name, number)) if number in view.serving else "",
            "share": view.traffic.get(number),
            "is_shadow": number == view.shadow,
        }

    statuses = sorted(view.statuses, key=lambda status: -status.version)
    shown = [x for x in statuses if with_retired or x.state is not State.RETIRED]
    return [row(status) for status in shown or statuses[:1]]


def _device(models: ModelsApi, address: Address) -> str:
    try:
        return models.describe(address).description.device
    except Fault:  # This worker is still catching up with the others.
        return ""


def _rollout(view: ModelView, traffic: Traffic) -> dict[str, Any]:
    shadow = str(view.shadow)
    comparison = {
        "results": traffic.shadow_results[shadow],
        "served_times": traffic.shadow_times[shadow, "served"],
        "shadow_times": traffic.shadow_times[shadow, "shadow"],
    }
    return {
        "version_traffic": {str(x): traffic.versions[str(x)] for x in view.serving},
        "shadow": None if view.shadow is None else {"version": shadow, **comparison},
    }


def _warnings(by_model: Mapping[str, Sequence[str]]) -> dict[str, Any]:
    """The repository's own have the empty name, so they come first."""
    found = [(name, text) for name in sorted(by_model) for text in by_model[name]]
    # File names may hold lone surrogates, which JSON writers refuse.
    first = [
        {"model": name, "text": text.encode(errors="replace").decode()}
        for name, text in found[:_MOST_WARNINGS]
    ]
    return {"first": first, "count": len(found)}
