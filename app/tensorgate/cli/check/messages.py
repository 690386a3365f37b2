"""What the command and its child process say to each other.

The command sends one `Task`. The child sends `Scanned`, then any number of `Step`, `Called`,
`Heartbeat` and `VersionReport`, and last `Finished`.
"""

from dataclasses import dataclass, field

from tensorgate.cli.check.report import Check, Finding, VersionReport
from tensorgate.config.settings import Settings
from tensorgate.contract import Address
from tensorgate.tensors.comparison.tolerance import Tolerance


@dataclass(slots=True)
class Task:
    """What to check, and what earlier children have found."""

    settings: Settings
    tolerance: Tolerance
    reported: set[Address] = field(default_factory=set)
    """These are loaded, as other models may call them, but are not tried again."""

    fatal_loads: dict[Address, str] = field(default_factory=dict)
    """The versions whose load ended a child, and how. They fail at once with that text."""


@dataclass(frozen=True, slots=True)
class Scanned:
    """What is wrong with the repository's layout."""

    findings: list[Finding]


@dataclass(frozen=True, slots=True)
class Step:
    """The child is about to run this version's code, which gets the blame if the child dies."""

    address: Address
    timeout_s: float
    """How long the child's event loop may be blocked."""

    has_own_process: bool = False
    check: Check = "load"
    when: str = "as it loaded"
    report: VersionReport | None = None
    """The report so far, or None for a load."""

    signature: str = ""


@dataclass(frozen=True, slots=True)
class Called:
    """A model is about to call another that runs in the child, and so could also end it."""

    name: str


class Heartbeat:
    """The child's event loop is running, so its own timeouts work."""


@dataclass(frozen=True, slots=True)
class Finished:
    """The child will send no more."""

    is_complete: bool
    """If not, a new child must try the remaining models."""

    is_unfit: bool
    """A model in it has hung or lost the GPU, so it is killed without unloading."""
