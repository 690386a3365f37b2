"""The results as Markdown, and their place in the docs."""

import math
import os
import platform
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from scripts.benchmark.errors import InvalidRun
from scripts.benchmark.rounds import Turn, Turns, typical

_END = "<!-- scripts/bench: end -->"
TURN_COLUMNS = ("requests a second", "slowest to fastest", "p50 (ms)", "p99 (ms)", "CPU (µs)")


def machine() -> str:
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"


def conditions(versions: Iterable[str], rounds: int, seconds: int) -> str:
    python = platform.python_version()
    first = f"{machine()}, Python {python}; --rounds {rounds} --seconds {seconds}"
    return "\n".join(f"- {line}" for line in (first, *versions))


def _figure(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 1 else 2}f}"


def rate(turns: Sequence[Turn]) -> str:
    return f"{_figure(typical(turns))} (p99 {_figure(typical(turns, 'p99_ms'))} ms)"


def lead(ratio: float) -> str:
    """Rounded down, so that no loss or miss looks like a tie."""
    text = f"{math.floor(round(ratio * 100, 6)) / 100:.2f}x"
    return f"**{text}, slower**" if ratio < 1 else text


def verdict(ratio: float, target: float) -> str:
    return f"{target:g}x, met" if ratio >= target else f"**{target:g}x, missed**"


def every_server(results: Mapping[str, Turns], title: str) -> str:
    def cell(turns: Sequence[Turn]) -> str:
        rates, p99_ms = [turn.per_s for turn in turns], typical(turns, "p99_ms")
        spread = (max(rates) - min(rates)) / 2 / typical(turns)
        return f"{_figure(typical(turns))} ±{spread:.0%} ({_figure(p99_ms)})"

    caption = "The rate, half the range of its rounds, and in brackets p99 in ms."
    return _grid(results, title, caption, cell)


def costs(results: Mapping[str, Turns], title: str) -> str:
    def cell(turns: Sequence[Turn]) -> str:
        return f"{typical(turns, 'cpu_us'):,.0f} ({max(turn.peak_mb for turn in turns):.0f})"

    caption = "CPU time for a request in µs, and in brackets peak RSS in MB."
    return _grid(results, title, caption, cell)


def _grid(
    results: Mapping[str, Turns], title: str, caption: str, cell: Callable[[Sequence[Turn]], str]
) -> str:
    rows = [
        [name, *(cell(turns[name]) if name in turns else "" for turns in results.values())]
        for name in sorted({name for turns in results.values() for name in turns})
    ]
    return table(title, caption, ["server", *results], rows)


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
