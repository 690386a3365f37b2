"""The command line of `check`. The rest is imported when it runs."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import click

from tensorgate.cli.compare.reporting import json_option, tolerance_options
from tensorgate.cli.launch import Command
from tensorgate.cli.options import given, setting_options, with_one_source
from tensorgate.config.settings import read_settings
from tensorgate.util.host import size_native_pools

_SETTINGS = {
    *("demo", "model_name", "timeout_s", "load_timeout_s", "refuse_pickles"),
    *("threads", "host", "http_port", "grpc_port", "trust_hub_code", "cache_dir", "cache_size"),
}
_FIXED_SETTINGS: dict[str, Any] = {
    "model_control_mode": "explicit",
    "load_model": ["*"],
    "max_loaded_models": None,
    "load_retries": 0,
    "response_cache_size": 0,  # Repeated requests must reach the model.
    "exit_on_error": False,
    "hide_model_errors": False,
    "log_level": "warning",
    "shutdown_timeout_s": 3,  # A slow unload must not delay the command for long.
}


@click.command(
    "check",
    cls=Command,
    short_help="Load and try the models in PATH, without serving them.",
    params=[
        click.Argument(["path"], required=False),
        json_option(),
        click.Option(["--strict"], is_flag=True, help="Exit with 1 on a warning too."),
        *tolerance_options(1e-3, 1e-4),
        *(option for option in setting_options() if option.name in _SETTINGS),
    ],
)
def command(as_json: bool, strict: bool, rtol: float, atol: float, **values: Any) -> None:
    """Load and try the models in PATH: a repository, one model's folder or one model file.

    It prints each signature with requests to try, tests that batching changes no answer, and
    explains layout mistakes. It exits with 1 on a fault. It opens no port; --host and the two
    port flags are for the curl and grpcurl lines.
    """
    settings = read_settings(**with_one_source(given(values)), **_FIXED_SETTINGS)
    size_native_pools(settings.threads_per_worker)
    os.environ.setdefault("PYTHONUNBUFFERED", "1")  # A child that is killed loses no prints.

    from tensorgate.cli.check import report
    from tensorgate.cli.check.run import check
    from tensorgate.tensors.comparison.tolerance import Tolerance

    with _stdout_kept_from_children():
        found = check(settings, Tolerance(rtol, atol), (lambda _: None) if as_json else report.show)
    passed = not (found.count("fault") or (strict and found.count("warning")))
    (report.show_json if as_json else report.show_ending)(found, passed)
    sys.exit(0 if passed else 1)


@contextlib.contextmanager
def _stdout_kept_from_children() -> Iterator[None]:
    """Models run in children, and what they print, even from native code, goes to stderr."""
    with os.fdopen(os.dup(1), "w", errors="backslashreplace") as ours:
        os.dup2(2, 1)
        try:
            with contextlib.redirect_stdout(ours):
                yield
        finally:
            os.dup2(ours.fileno(), 1)
