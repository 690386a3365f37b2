"""The command line of `score`. The rest is imported when it runs."""

import gc
import signal
from pathlib import Path

import click

from tensorgate.cli.launch import Command
from tensorgate.errors import Fault


@click.command("score", cls=Command, short_help="Run a model on each row of a file.")
@click.argument("model", type=click.Path(exists=True, path_type=Path))
@click.argument(
    "source", metavar="INPUT", type=click.Path(exists=True, dir_okay=False, path_type=Path)
)
@click.argument("output", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--keep", multiple=True, metavar="COLUMN", help="Copy it to OUTPUT.  [repeatable]")
@click.option(
    "--model-output",
    "outputs",
    multiple=True,
    metavar="NAME",
    help="Write it, such as predict_proba, instead of the default outputs.  [repeatable]",
)
def command(
    model: Path, source: Path, output: Path, keep: tuple[str, ...], outputs: tuple[str, ...]
) -> None:
    """Run MODEL, a model's file or folder, on each row of INPUT, and write OUTPUT.

    Each file is CSV (.csv), Parquet (.parquet) or JSON Lines (.jsonl). OUTPUT appears only when
    all rows are scored.
    """
    from tensorgate.cli.score.run import score

    for number in (signal.SIGTERM, signal.SIGHUP):  # So that the unfinished file is removed.
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    gc.set_threshold(100_000)  # Rows have no cycles, and searching them takes much of the time.
    try:
        score(model, source, output, keep, outputs)
    except Fault as fault:
        click.echo(fault.trace, err=True, nl=False)
        raise click.ClickException(str(fault)) from None
    except OSError as error:
        raise click.ClickException(
            f"cannot score {source} into {output}: {error.strerror}"
        ) from None
