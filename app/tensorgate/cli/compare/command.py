"""The command line of `compare`. The rest is imported when it runs."""

import sys
from pathlib import Path

import click

from tensorgate.cli.compare.reporting import json_option, tolerance_options
from tensorgate.errors import ConfigError
from tensorgate.tensors.comparison import USUAL_TOLERANCE


class _CannotStart(click.ClickException):
    exit_code = 2  # 1 means that the servers differ.


@click.command(
    "compare",
    short_help="Replay requests against two servers, and report the differences.",
    params=[
        click.Argument(["old_url"]),
        click.Argument(["new_url"]),
        click.Argument(["file"], type=click.Path(path_type=Path), metavar="REQUESTS.jsonl"),
        json_option(),
        *tolerance_options(*USUAL_TOLERANCE),
        click.Option(
            ["--timeout-s"],
            type=click.FloatRange(0, 86_400, min_open=True),
            default=60,
            show_default=True,
            metavar="SECONDS",
            help="Time for each server to answer each request.",
        ),
    ],
)
def command(
    old_url: str,
    new_url: str,
    file: Path,
    as_json: bool,
    rtol: float,
    atol: float,
    timeout_s: float,
) -> None:
    """Send each request in a file to two servers, and report how their answers differ.

    \b
    The file has one request a line; `serve --record-requests FILE` writes one:
      {"path": "/v1/models/NAME:predict", "body": {"instances": [1.0]}}

    The folder of `serve --log-predictions DIR`, or one of its files, will do too.

    A URL starts with http://, https://, grpc:// or grpcs://. API keys go in TENSORGATE_OLD_KEY and
    TENSORGATE_NEW_KEY. It exits with 0 if the answers are the same,
    1 if they differ, and 2 if it cannot tell.
    """
    from tensorgate.cli.compare import report
    from tensorgate.cli.compare.connect import client_for
    from tensorgate.cli.compare.replay import Run
    from tensorgate.cli.compare.request_file import read_requests
    from tensorgate.tensors.comparison.tolerance import Tolerance

    try:
        clients = client_for("old", old_url, timeout_s), client_for("new", new_url, timeout_s)
        requests = saved = read_requests(file)
        for client in clients:
            requests = client.sendable(requests)
    except ConfigError as error:
        raise _CannotStart(str(error)) from None
    run = Run(clients, len(requests), Tolerance(rtol, atol), left_out=len(saved) - len(requests))
    if sys.stderr.isatty():
        with click.progressbar(requests, label="Replaying", show_pos=True, file=sys.stderr) as bar:
            run.replay(bar)
    else:
        run.replay(requests)
    (report.show_json if as_json else report.show)(run)
    sys.exit(report.EXIT_CODES[report.outcome(run)[0]])
