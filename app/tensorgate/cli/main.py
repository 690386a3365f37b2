"""The `tensorgate` command and its own `serve`."""

from typing import TYPE_CHECKING, Any

import click

from tensorgate.cli.check.command import command as check
from tensorgate.cli.compare.command import command as compare
from tensorgate.cli.launch import Command, Launch, run
from tensorgate.cli.options import given, setting_options, with_one_source
from tensorgate.cli.score.command import command as score
from tensorgate.cli.tfserving.command import command as tfserving
from tensorgate.cli.triton import command as triton
from tensorgate.config.settings import Settings

if TYPE_CHECKING:
    from tensorgate.repository.catalog import Source


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="tensorgate")
def main() -> None:
    """Serve models over KServe v2 and TensorFlow Serving's API, by HTTP and gRPC."""


@main.command(cls=Command, params=[click.Argument(["path"], required=False), *setting_options()])
def serve(**values: Any) -> None:
    """Serve PATH: a repository, one model's folder or one model file.

    Each option is also TENSORGATE_<NAME> in the environment.
    """
    run(Launch(with_one_source(given(values))), _repository)


def _repository(settings: Settings) -> "Source":
    from tensorgate.repository.scan import Repository

    return Repository(settings)


main.add_command(tfserving)
main.add_command(triton)
main.add_command(check)
main.add_command(compare)
main.add_command(score)
