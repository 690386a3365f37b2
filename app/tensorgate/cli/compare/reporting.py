"""What the commands that print a report share."""

import math

import click


def json_option() -> click.Option:
    return click.Option(["--json", "as_json"], is_flag=True, help="Print the report as JSON.")


def tolerance_options(relative: float, absolute: float) -> list[click.Option]:
    return [
        click.Option(
            [flag], default=default, show_default=True, type=float, callback=_finite, help=text
        )
        for flag, default, text in (
            ("--rtol", relative, "Two floats a and b agree if |a - b| <= atol + rtol * |a|."),
            ("--atol", absolute, "See --rtol."),
        )
    ]


def _finite(context: click.Context, option: click.Parameter, value: float) -> float:
    if not 0 <= value < math.inf:
        raise click.BadParameter(f"expected a finite number, 0 or more; got {value}")
    return value


def echo(line: str = "", colour: str | None = None) -> None:
    """Names and errors come from models and servers, and must not drive the terminal."""
    click.secho(repr(line)[1:-1] if not line.isprintable() else line, fg=colour)
