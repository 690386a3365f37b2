"""The `tensorgate` command and its own `serve`."""

from typing import TYPE_CHECKING, Any

import click

from tensorgate.cli.launch import Command, Launch, run
from tensorgate.cli.options import given, setting_options
from tensorgate.cli.tfserving.command import command as tfserving
from tensorgate.cli.triton import command as triton
from tensorgate.settings import Settings

if TYPE_CHECKING:
    from tensorgate.serving.repository import Source


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="tensorgate")
def main() -> None:
    """Serve models over KServe v2 and TensorFlow Serving's REST API."""


@main.command(cls=Command, params=[click.Argument(["path"], required=False), *setting_options()])
def serve(**values: Any) -> None:
    """Serve PATH: a repository, one model's folder or one model file.

    Each option is also TENSORGATE_<NAME> in the environment.
    """
    chosen = given(values)
    if "path" in chosen or chosen.get("demo"):  # Either one overrides the other's variable.
        chosen = {"path": None, "demo": False, **chosen}
    run(Launch(chosen), _repository)


def _repository(settings: Settings) -> "Source":
    from tensorgate.serving.repository import Repository

    return Repository(settings)


main.add_command(tfserving)
main.add_command(triton)
