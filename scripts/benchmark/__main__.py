import argparse
import shutil
import signal
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from scripts.benchmark import footprint, report, rounds
from scripts.benchmark.errors import InvalidRun
from scripts.benchmark.servers import SERVERS
from scripts.benchmark.workloads import WORKLOADS


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description="Compares inference servers with wrk, and prints Markdown tables.",
    )
    parser.add_argument("--rounds", type=positive, default=5, help="turns each (default: 5)")
    parser.add_argument("--seconds", type=positive, default=5, help="of a turn (default: 5)")
    for flag, table in (("--workloads", WORKLOADS), ("--servers", SERVERS)):
        parser.add_argument(
            flag,
            nargs="+",
            choices=list(table),
            default=list(table),
            metavar="NAME",
            help=f"any of {', '.join(table)} (default: all)",
        )
    parser.add_argument(
        "--peers",
        type=Path,
        metavar="DIR",
        help="use the virtual environments DIR/<server> as they are (default: install in .peers/)",
    )
    return parser.parse_args(arguments)


def run(options: argparse.Namespace, scratch: Path) -> str:
    if not shutil.which("wrk"):
        raise InvalidRun("wrk is not on PATH; on Debian or Ubuntu, run: apt-get install wrk")
    peers = (options.peers or Path(__file__).parents[2] / ".peers").absolute()
    servers = [kind(peers) for name, kind in SERVERS.items() if name in options.servers]
    workloads = [workload for name, workload in WORKLOADS.items() if name in options.workloads]
    if not options.peers:
        for server in servers:
            server.install()
    versions = [server.describe() for server in servers]
    footprints = {
        server.name: footprint.measure(server.for_footprint(), scratch, options.rounds)
        for server in servers
    }
    with ExitStack() as stack:
        running = [stack.enter_context(server.start(scratch)) for server in servers]
        pairs = list(zip(servers, running, strict=True))
        results = {
            workload: rounds.take_turns(
                workload,
                [process for server, process in pairs if server.can_serve(workload)],
                options.rounds,
                options.seconds,
            )
            for workload in workloads
        }
    return "\n\n".join(
        [
            report.conditions(versions, options.rounds, options.seconds),
            report.throughput([server.name for server in servers], results),
            report.latency([server.name for server in servers], results),
            report.start_up(footprints),
        ]
    )


def main() -> None:
    options = parse(sys.argv[1:])
    # The servers are in sessions of their own, so only unwinding stops them.
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        with tempfile.TemporaryDirectory(prefix="tensorgate-bench-") as scratch:
            print(run(options, Path(scratch)))
    except InvalidRun as error:
        sys.exit(f"no result: {error}")


if __name__ == "__main__":
    main()
