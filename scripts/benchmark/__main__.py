import argparse
import shutil
import signal
import sys
import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

from scripts.benchmark import chart, report
from scripts.benchmark.errors import InvalidRun
from scripts.benchmark.sections import Plan, comparisons, forms, memory, minilm, start_up
from scripts.benchmark.servers import BASELINES, SERVERS
from scripts.benchmark.workloads import WORKLOADS

_ROOT = Path(__file__).parents[2]
_OTHER_SECTIONS = {"forms": forms, "minilm": minilm, "memory": memory, "start-up": start_up}
_COMPARISONS = comparisons.COMPARISONS | comparisons.AGAINST_BASELINE
_CHOICES = {
    "sections": [*_COMPARISONS, *_OTHER_SECTIONS],
    "workloads": list(WORKLOADS | forms.SUBJECTS),
    "servers": [*SERVERS, *BASELINES.values()],
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description="Compares inference servers with wrk, and prints Markdown tables.",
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
        help="rewrite the results in docs/benchmarks.md, and draw docs/benchmarks.svg",
    )
    options = parser.parse_args(arguments)
    for option in (*_CHOICES, "baseline"):
        if options.write_docs and getattr(options, option):
            parser.error(f"the docs hold one whole run, so --write-docs cannot go with --{option}")
    usual = ["baseline"] if options.baseline else [*comparisons.COMPARISONS, *_OTHER_SECTIONS]
    for option, names in (_CHOICES | {"sections": usual}).items():
        setattr(options, option, getattr(options, option) or names)
    if not options.baseline and comparisons.AGAINST_BASELINE.keys() & options.sections:
        parser.error("the baseline sections need --baseline")
    return options


def prepare(plan: Plan, sections: Collection[str], may_install: bool) -> str:
    """Install the peers that will run, and give the conditions of the run."""
    if not shutil.which("wrk"):
        raise InvalidRun("wrk is not on PATH; on Debian or Ubuntu, run: apt-get install wrk")
    chosen = [comparison for name, comparison in _COMPARISONS.items() if name in sections]
    used = SERVERS if "start-up" in sections else [x for m in chosen for x in m.servers]
    names = ["tensorgate", *(name for name in used if name in plan.servers)]
    servers = {
        SERVERS[name].program: SERVERS[name](plan.peers) for name in names if name in SERVERS
    }.values()
    if may_install:
        for server in servers:
            server.install()
    versions = [server.describe() for server in servers]
    if plan.baseline:
        versions.append(f"baseline, from {plan.baseline}: {plan.setups['baseline'].describe()}")
    return report.conditions(versions, plan.rounds, plan.seconds)


def run(plan: Plan, sections: Collection[str]) -> tuple[list[str], comparisons.Results]:
    """Tables are printed as they come, so that a late failure does not lose them."""
    tables = []

    def show(table: str) -> None:
        print(table, end="\n\n", flush=True)
        tables.append(table)

    chosen = [comparison for name, comparison in _COMPARISONS.items() if name in sections]
    if results := comparisons.measure(plan, chosen):
        for comparison in chosen:
            show(comparisons.ratios(comparison, results))
        show(comparisons.details(results))
    for name, section in _OTHER_SECTIONS.items():
        if name in sections:
            show(section.run(plan))
    return tables, results


def publish(page: Path, tables: Sequence[str], results: comparisons.Results) -> None:
    picture = page.with_suffix(".svg")
    picture.write_text(chart.draw(results), "utf-8")
    image = f"![Requests a second for each server and workload]({picture.name})"
    report.rewrite(page, "\n\n".join([image, *tables]))


def main() -> None:
    options = parse(sys.argv[1:])
    # The servers are in sessions of their own, so only unwinding stops them.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    page, peers = _ROOT / "docs/benchmarks.md", (options.peers or _ROOT / ".peers").absolute()
    chosen = (options.rounds, options.seconds, options.workloads, options.servers)
    try:
        if options.write_docs:
            report.around_results(page)  # Better to miss the marks now than after the run.
        with tempfile.TemporaryDirectory(prefix="tensorgate-bench-") as scratch:
            plan = Plan(
                *chosen, peers, Path(scratch), options.baseline and options.baseline.absolute()
            )
            conditions = prepare(plan, options.sections, may_install=not options.peers)
            print(conditions, end="\n\n", flush=True)
            tables, results = run(plan, options.sections)
        if options.write_docs:
            publish(page, [conditions, *tables], results)
    except InvalidRun as error:
        sys.exit(f"the run is invalid: {error}")


if __name__ == "__main__":
    main()
