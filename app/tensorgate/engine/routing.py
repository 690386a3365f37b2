"""Which load answers a request, and what to say when none does."""

from dataclasses import dataclass, field

from tensorgate.contract import Address
from tensorgate.errors import InvalidInput, NotFound, Unavailable
from tensorgate.lifecycle.status import State, VersionStatus
from tensorgate.lifecycle.view import ModelView
from tensorgate.util.text import quote, shorten, unknown


class StillLoading(Unavailable):
    """The model cannot answer yet, and soon may."""

    def __init__(self, message: str = "the server is still loading its models") -> None:
        super().__init__(message)


@dataclass(slots=True)
class RoutingTable:
    """Which load serves each version and label. The event loop owns it."""

    views: dict[str, ModelView] = field(default_factory=dict)
    is_complete: bool = False
    """False during start-up, when a model may be missing only because the scan is not in."""

    def set_view(self, name: str, view: ModelView) -> None:
        self.views[name] = view
        if not view.statuses:  # Nothing is left to say about it.
            del self.views[name]

    def served_names(self) -> list[str]:
        return sorted(name for name, view in self.views.items() if view.serving)

    def view(self, name: str) -> ModelView:
        if name in self.views:
            return self.views[name]
        for view in self.views.values():
            if name in view.aliases:
                return view
        if not self.views and not self.is_complete:
            raise StillLoading
        raise NotFound(unknown("model", name, self.served_names(), "the server"))

    def shares(self, address: Address) -> dict[int, float]:
        """The loads that may answer, by id, each with its share. The largest share is first."""
        view = self.view(address.name)
        version = self._version(address, view)
        if version is not None:
            shares = {version: 100.0} if version in view.serving else {}
        else:
            shares = _default_shares(view)
        if not shares:
            raise _not_served(address.name, version, view)
        by_share = sorted(shares, key=lambda number: (-shares[number], -number))
        return {view.serving[number]: shares[number] for number in by_share}

    def statuses(self, address: Address) -> list[VersionStatus]:
        view = self.view(address.name)
        version = self._version(address, view)
        statuses = [status for status in view.statuses if version in (None, status.version)]
        if not statuses:
            raise _not_served(address.name, version, view)
        return statuses

    def _version(self, address: Address, view: ModelView) -> int | None:
        if address.label is None:
            return address.version
        if address.label in view.labels:
            return view.labels[address.label]
        if not self.is_complete:
            raise StillLoading
        owner = f"model {quote(address.name)}"
        problem = unknown("label", address.label, view.labels, owner)
        if address.is_label_a_guess:
            raise NotFound(f"a version is a number or a label: {problem}")
        raise InvalidInput(problem)


def _default_shares(view: ModelView) -> dict[int, float]:
    """The split's versions that are serving. With none of them, the highest but the shadow."""
    answering = view.serving.keys() - {view.shadow}
    if shares := {number: share for number, share in view.traffic.items() if number in answering}:
        return shares
    return {max(answering): 100} if answering else {}


def _not_served(name: str, version: int | None, view: ModelView) -> NotFound | StillLoading:
    subject = f"model {quote(name)}" + ("" if version is None else f" version {version}")
    statuses = [status for status in view.statuses if version in (None, status.version)]
    if any(status.state in (State.LOADING, State.LOADED) for status in statuses):
        return StillLoading(f"{subject} is still loading")
    if reasons := [status.reason for status in statuses if status.reason]:
        return NotFound(f"{subject} is not served: {shorten(reasons[-1], 400)}")
    if version is None and view.serving:
        return NotFound(f"{subject} serves only its shadow, version {view.shadow}")
    served = shorten(", ".join(map(str, sorted(view.serving))))
    return NotFound(f"{subject} is not loaded" + (served and f"; the versions served are {served}"))
