"""The outcome of a run, and its two printed forms."""

import json
import math
from collections import Counter
from dataclasses import asdict
from typing import Any, get_args

import click
import numpy as np

from tensorgate.cli.compare.replay import Result, Run, Verdict
from tensorgate.cli.compare.reporting import echo
from tensorgate.util.text import counted

EXIT_CODES = {"same": 0, "different": 1, "inconclusive": 2}

_MOST_SHOWN = {"different": 10, "failed": 3, "refused": 3}
_WORDS = {
    "same": "same",
    "different": "different",
    "refused": "refused by both",
    "failed": "failed on both",
}


def outcome(run: Run) -> tuple[str, str]:
    """A key of `EXIT_CODES`, and the reason in words."""
    counts = Counter(result.verdict for result in run.results)
    if run.stopped:
        return "inconclusive", f"stopped after {len(run.results)} of {run.total}: {run.stopped}"
    if counts["different"]:
        return "different", f"{counts['different']} of {counted(run.total, 'request')}"
    # That both are healthy, or have the same metadata, says nothing of their answers.
    posts = [result for result in run.results if result.request.method == "POST"]
    if not any(result.verdict == "same" for result in posts or run.results):
        return "inconclusive", f"no {'POST ' * bool(posts)}request was answered by both servers"
    if counts["failed"]:
        return "inconclusive", f"{counted(counts['failed'], 'request')} failed on both servers"
    rest = f"; {run.left_out} more could not be sent over gRPC" if run.left_out else ""
    return "same", f"no difference in {counted(run.total, 'request')}{rest}"


def _latencies_ms(run: Run) -> list[dict[str, float] | None]:
    pairs = [result.seconds for result in run.results if result.seconds]
    if not pairs:
        return [None, None]
    columns = np.percentile(np.array(pairs) * 1000, [50, 95, 100], axis=0).T.round(3).tolist()
    return [dict(zip(("p50", "p95", "max"), column, strict=True)) for column in columns]


def _worst(run: Run) -> Result | None:
    measured = [
        (x.worst.excess, x.worst.absolute, -index, x)
        for index, x in enumerate(run.results)
        if x.worst
    ]
    return max(measured)[-1] if measured else None


def show(run: Run) -> None:
    for verdict, most in _MOST_SHOWN.items():
        results = [result for result in run.results if result.verdict == verdict]
        for result in results[:most]:
            colour = "red" if verdict == "different" else "yellow"
            echo(f"{result.request.where}, {result.request.path}: {_WORDS[verdict]}", colour)
            for x in result.differences:
                subject = f"{x.kind} of {x.where}" if x.kind in ("shape", "datatype") else x.where
                count = f" (the worst of {x.count} values)" if x.count > 1 else ""
                echo(f"  {subject}: old {x.old}, new {x.new}{count}")
        if len(results) > most:
            echo(f"and {len(results) - most} more {_WORDS[verdict]}; --json lists them all")
        if results:
            echo()
    counts = Counter(result.verdict for result in run.results)
    if counts:
        parts = [f"{counts[x]} {_WORDS[x]}" for x in get_args(Verdict) if counts[x]]
        echo(f"Requests    {', '.join(parts)}")
    if (found := _worst(run)) and (worst := found.worst):
        side = "beyond" if worst.excess > 1 else "within"
        echo(
            f"Worst case  {found.request.where}, {worst.where}: old {worst.old}, "
            f"new {worst.new}; {worst.absolute:.3g} apart, {side} the tolerance"
        )
    for client, latency in zip(run.clients, _latencies_ms(run), strict=True):
        if latency:
            figures = ", ".join(f"{name} {ms:.2f} ms" for name, ms in latency.items())
            echo(f"{client.side.capitalize():11} {figures}  ({client.url})")
    name, reason = outcome(run)
    echo(f"{name.capitalize()}: {reason}", "green" if name == "same" else "red")


def _location(result: Result) -> dict[str, object]:
    request = result.request
    return {"file": request.file, "line": request.line} if request.file else {"line": request.line}


def show_json(run: Run) -> None:
    name, reason = outcome(run)
    counts = Counter(result.verdict for result in run.results)
    document: dict[str, Any] = {
        "outcome": name,
        "reason": reason,
        "requests": {"total": run.total, **{x: counts[x] for x in get_args(Verdict)}},
        "tolerance": asdict(run.tolerance),
        "worst": None,
    }
    if (result := _worst(run)) and (worst := result.worst):
        document["worst"] = {
            **_location(result),
            "where": worst.where,
            # As text, which holds NaN and any integer.
            "old": str(worst.old),
            "new": str(worst.new),
            "distance": worst.absolute if worst.absolute < math.inf else None,
            "within_tolerance": worst.excess <= 1,
        }
    for client, latency in zip(run.clients, _latencies_ms(run), strict=True):
        document[client.side] = {"url": client.url, "latency_ms": latency}
    document["results"] = [
        {
            **_location(x),
            "path": x.request.path,
            "verdict": x.verdict,
            "differences": list(map(asdict, x.differences)),
        }
        for x in run.results
        if x.verdict != "same"
    ]
    click.echo(json.dumps(document, indent=2))
