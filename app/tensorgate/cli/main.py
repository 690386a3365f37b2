"""The commands. They import the server late, after they have sized native thread pools."""

import os
from typing import Any

import click

from tensorgate import logs
from tensorgate.cli.options import given, setting_options
from tensorgate.cpus import size_native_pools
from tensorgate.errors import ConfigError
from tensorgate.settings import read_settings


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="tensorgate")
def main() -> None:
    """Serve models over KServe v2 and TensorFlow Serving's REST API."""


@main.command(params=[click.Argument(["path"], required=False), *setting_options()])
def serve(**values: Any) -> None:
    """Serve PATH: a repository, one model's folder or one model file.

    Each option is also TENSORGATE_<NAME> in the environment.
    """
    chosen = given(values)
    if "path" in chosen or chosen.get("demo"):  # Either one overrides the other's variable.
        chosen = {"path": None, "demo": False, **chosen}
    try:
        settings = read_settings(**chosen)
        logs.configure(settings.log_level, settings.log_format)
        size_native_pools(settings.threads_per_worker)
        os.environ.setdefault("PYTHONUNBUFFERED", "1")  # So that a child's print shows at once.

        from tensorgate.cli.banner import announce
        from tensorgate.http import server
        from tensorgate.serving.repository import Repository

        server.serve(settings, Repository(settings), lambda *served: announce(settings, *served))
    except ConfigError as error:
        raise click.ClickException(str(error)) from None
