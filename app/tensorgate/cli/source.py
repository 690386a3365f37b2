"""Which models a command line means."""

from typing import Any


def with_one_source(chosen: dict[str, Any]) -> dict[str, Any]:
    """PATH and --demo each override the other's variable."""
    if "path" in chosen or chosen.get("demo"):
        return {"path": None, "demo": False, **chosen}
    return chosen
