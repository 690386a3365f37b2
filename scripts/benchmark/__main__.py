import argparse
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Collection, Sequence
from pathlib import Path

from scripts.benchmark import report
from scripts.benchmark.errors import InvalidRun
from scripts.benchmark.sections import (
    Plan,
    comparisons,
    embeddings,
    forms,
    grpc,
    many_models,
    memory,
    minilm,
    resnet,
    start_up,
    tabular,
)
from scripts.benchmark.servers import BASELINES, SERVERS
from scripts.benchmark.servers.base import Server
from scripts.benchmark.workloads import WORKLOADS

_ROOT = Path(__file__).parents[2]
_OTHER_SECTIONS = {
    "tabular": tabular,
    "resnet": resnet,
    "embeddings": embeddings,
    "grpc": grpc,
    "forms": forms,
    "minilm": minilm,
    "memory": memory,
    "start-up": start_up,
    "many-models": many_models,
}
_HTTP = "http"  # The block of the docs that the comparisons share. Other sections have their own.
_TOOLS = {_HTTP: "wrk", "tabular": "wrk", "forms": "wrk", "minilm": "wrk", "grpc": "h2load"}
_PACKAGES = {"wrk": "wrk", "h2load": "nghttp2-client"}
_COMPARISONS = comparisons.COMPARISONS | comparisons.AGAINST_BASELINE
_MORE_SERVERS = {kind.name: kind for kind in (*tabular.SERVERS, *embeddings.SERVERS)}
_CHOICES = {
    "sections": [*_COMPARISONS, *_OTHER_SECTIONS],
    "workloads": [*(WORKLOADS | forms.SUBJECTS), *embeddings.TRAFFIC, *tabular.WORKLOADS],
    "servers": [*(SERVERS | _MORE_SERVERS), *BASELINES.values()],
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description="Compares inference servers, and prints Markdown tables.",
    )
    parser.add_argument("--rounds", type=positive, default=7, help="turns each (default: 7)")
    parser.add_argument("--seconds", type=positive, default=1, help="of a turn (default: 1)")
    for option, names in _CHOICES.items():
        parser.add_argument(
            f"--{option}",
            nargs="+",
            choices=names,
            metavar="NAME",
            help=f"any of {', '.join(names)} (default: all)",
        )
    parser.add_argument(
        "--peers",
        type=Path,
        metavar="DIR",
        help="use the virtual environments DIR/<peer> as they are (default: install in .peers/)",
    )
    parser.add_argument(
        "--baseline",
        type=Path,
        metavar="PYTHON",
        help="compare with the Tensorgate that this interpreter has (default section: baseline)",
    )
    parser.add_argument(
        "--write-docs",
        action="store_true",
        help="rewrite the results of the sections that are run, in docs/benchmarks.md",
    )
    options = parser.parse_args(arguments)
    for option in ("workloads", "servers", "baseline"):
        if options.write_docs and getattr(options, option):
            parser.error(f"the docs hold whole sections, so --write-docs cannot go with --{option}")
    usual = ["baseline"] if options.baseline else [*comparisons.COMPARISONS, *_OTHER_SECTIONS]
    for option, names in (_CHOICES | {"sections": usual}).items():
        setattr(options, option, getattr(options, option) or names)
    if not options.baseline and comparisons.AGAINST_BASELINE.keys() & options.sections:
        parser.error("the baseline sections need --baseline")
    missing = [name for name in comparisons.COMPARISONS if name not in options.sections]
    if options.write_docs and 0 < len(missing) < len(comparisons.COMPARISONS):
        parser.error(f"the HTTP results are written together; add the sections {' '.join(missing)}")
    return options


def blocks_of(sections: Collection[str]) -> list[str]:
    others = [name for name in _OTHER_SECTIONS if name in sections]
    return [_HTTP, *others] if _COMPARISONS.keys() & sections else others


def servers_of(block: str, sections: Collection[str]) -> Sequence[type[Server]]:
    compared = [x for name in sections if name in _COMPARISONS for x in _COMPARISONS[name].servers]
    kinds: dict[str, Sequence[type[Server]]] = {
        _HTTP: [SERVERS[name] for name in compared if name in SERVERS],
        "tabular": tabular.SERVERS,
        "resnet": [resnet.Serving],
        "grpc": grpc.SERVERS,
        "embeddings": embeddings.SERVERS,
        "start-up": list(SERVERS.values()),
    }
    return kinds.get(block, [SERVERS["tensorgate"]])


def prepare(plan: Plan, block: str, sections: Collection[str], may_install: bool) -> str:
    """Install the peers that a block needs, and give the conditions of its run."""
    tool = _TOOLS.get(block)
    if tool and not shutil.which(tool):
        advice = f"on Debian or Ubuntu, run: apt-get install {_PACKAGES[tool]}"
        raise InvalidRun(f"{tool} is not on PATH; {advice}")
    kinds = [kind for kind in servers_of(block, sections) if kind.name in plan.servers]
    servers = {kind.program: kind(plan.peers) for kind in kinds}.values()
    if may_install:
        for server in servers:
            server.install()
    versions = [server.describe() for server in servers]
    if plan.baseline:
        versions.append(f"baseline, from {plan.baseline}: {plan.setups['baseline'].describe()}")
    return report.conditions(versions, plan.rounds, plan.seconds)


def run(plan: Plan, sections: Collection[str], may_install: bool, page: Path | None) -> None:
    """Each block is printed and written as it ends, so that a later failure does not lose it."""
    conditions = {}
    for block in blocks_of(sections):
        if page:
            report.around_results(page, block)  # Better to miss the marks now than after the run.
        conditions[block] = prepare(plan, block, sections, may_install)
    for block in conditions:
        started = time.perf_counter()
        if block == _HTTP:
            chosen = [each for name, each in _COMPARISONS.items() if name in sections]
            tables = comparisons.run(plan, chosen)
        else:
            tables = _OTHER_SECTIONS[block].run(plan)
        print(f"{block} took {time.perf_counter() - started:.0f} s", file=sys.stderr)
        results = f"{tables}\n\n{conditions[block]}"
        print(results, end="\n\n", flush=True)
        if page:
            report.rewrite(page, block, results)


def main() -> None:
    options = parse(sys.argv[1:])
    # The servers are in sessions of their own, so only unwinding stops them.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    page = _ROOT / "docs/benchmarks.md" if options.write_docs else None
    peers = (options.peers or _ROOT / ".peers").absolute()
    baseline = options.baseline and options.baseline.absolute()
    chosen = (options.rounds, options.seconds, options.workloads, options.servers)
    try:
        with tempfile.TemporaryDirectory(prefix="tensorgate-bench-") as scratch:
            plan = Plan(*chosen, peers, Path(scratch), baseline, page and page.parent)
            run(plan, options.sections, not options.peers, page)
    except InvalidRun as error:
        sys.exit(f"the run is invalid: {error}")


if __name__ == "__main__":
    main()
