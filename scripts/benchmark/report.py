"""The results as Markdown, and their place in the docs."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from scripts.benchmark.errors import InvalidRun
from scripts.benchmark.rounds import Turn, typical

_END = "<!-- scripts/bench: end -->"
TURN_COLUMNS = ("requests a second", "slowest to fastest", "p50 (ms)", "p99 (ms)", "CPU (µs)")


def conditions(versions: Iterable[str], rounds: int, seconds: int) -> str:
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    machine = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
    first = f"{machine}, Python {platform.python_version()}; --rounds {rounds} --seconds {seconds}"
    return "\n".join(f"- {line}" for line in (first, *versions))


def turn_cells(turns: Sequence[Turn]) -> list[str]:
    rates = [turn.per_s for turn in turns]
    return [
        f"{typical(turns):,.0f}",
        f"{min(rates):,.0f} to {max(rates):,.0f}",
        f"{typical(turns, 'p50_ms'):.2f}",
        f"{typical(turns, 'p99_ms'):.2f}",
        f"{typical(turns, 'cpu_us'):,.0f}",
    ]


def table(title: str, caption: str, head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *rows)]
    return "\n".join([f"### {title}", "", caption, "", *lines])


def around_results(page: Path, block: str) -> tuple[str, str]:
    """The text that comes before one block of the page's results, and after it."""
    start = f"<!-- scripts/bench: {block} -->"
    before, _, rest = page.read_text("utf-8").partition(start)
    _, end, after = rest.partition(_END)
    if not end:
        raise InvalidRun(f"{page} must hold {start}, and then {_END}")
    return f"{before}{start}\n\n", f"\n\n{_END}{after}"


def rewrite(page: Path, block: str, results: str) -> None:
    before, after = around_results(page, block)
    page.write_text(before + results + after, "utf-8")
