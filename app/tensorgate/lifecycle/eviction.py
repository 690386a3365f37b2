"""The eviction rule, as pure functions of what the workers say that their models are doing."""

import enum
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple


class Activity(enum.IntEnum):
    """What a model is busy with. The higher it is, the harder the model is to unload."""

    IDLE = 0
    REQUESTS = 1
    STREAMS = 2
    SEQUENCES = 3
    NEEDED = 4
    """Another model is calling it, or is made of it."""


class Use(NamedTuple):
    """What one model is doing, and when its last call ended, on the monotonic clock."""

    activity: Activity
    last_at: float


def combined(reports: Iterable[Mapping[str, Use]]) -> dict[str, Use]:
    uses: dict[str, Use] = {}
    for report in reports:
        for name, use in report.items():
            other = uses.get(name, use)
            uses[name] = Use(max(use.activity, other.activity), max(use.last_at, other.last_at))
    return uses


def victims(uses: Mapping[str, Use], paused: Collection[str], count: int, busy: int) -> list[str]:
    """Up to `count` models to unload: idle ones, the one used longest ago first.

    If fewer than `busy` are idle, models with requests make up that number, as they can be drained.
    Those that are paused already come before their equals, so that a drain is not begun again.
    """
    order = sorted(uses, key=lambda x: (uses[x].activity, x not in paused, uses[x].last_at))
    return [
        name
        for index, name in enumerate(order[: max(count, 0)])
        if uses[name].activity <= (Activity.STREAMS if index < busy else Activity.IDLE)
    ]
