"""From a command line to a running server, for all the serving commands."""

import difflib
import logging
import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tensorgate.cli.options import given, setting_options
from tensorgate.config.settings import Settings, read_settings
from tensorgate.errors import ConfigError
from tensorgate.telemetry import logs
from tensorgate.util.host import size_native_pools
from tensorgate.util.text import how_to_install

if TYPE_CHECKING:
    from tensorgate.repository.catalog import Source

log = logging.getLogger("tensorgate")

# The other programs name their models in their own ways.
_SERVE_ONLY = {"demo", "model_name"}


@dataclass(slots=True)
class Launch:
    """Settings from our flags, then translated flags, then the environment, then defaults."""

    own: dict[str, Any]
    translated: dict[str, Any] = field(default_factory=dict)
    defaults: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    """For the log, once that is set up."""

    def is_set(self, name: str) -> bool:
        return name in self.own or bool(os.environ.get(f"TENSORGATE_{name.upper()}"))

    def offer_grpc(self, default_port: int | None, is_asked_for: bool, problem: str = "") -> bool:
        """For a program whose gRPC port is open by default. Returns whether it can be here.

        `problem` names a flag that guards the port and that we cannot honour.
        """
        if not (find_spec("grpc") and find_spec("google") and find_spec("google.protobuf")):
            self.warnings.append(f"gRPC is not served; {how_to_install('grpc')}")
            self.no_grpc()
            return False
        is_asked_for = is_asked_for or self.is_set("grpc_port")
        if problem:
            if is_asked_for or self.is_set("grpc_socket"):
                raise ConfigError(problem)
            self.warnings.append(f"gRPC is not served, because {problem}")
            self.no_grpc()
            return False
        self.defaults.update(grpc_port=default_port, grpc_optional=not is_asked_for)
        return True

    def add_grpc_options(self, options: Iterable[str]) -> None:
        """Those of our own flag come last, and so they win."""
        if added := ",".join(options):
            self.own["grpc_options"] = f"{added},{self.own.get('grpc_options', '')}"

    def no_grpc(self) -> None:
        self.own.update(grpc_port=None, grpc_socket=None)

    def settings(self) -> Settings:
        defaults = {name: value for name, value in self.defaults.items() if not self.is_set(name)}
        return read_settings(**(defaults | self.translated | self.own))


def run(launch: Launch, make_source: Callable[[Settings], "Source"]) -> None:
    """The server is imported late, once native thread pools have been sized."""
    _open_standard_streams()
    settings = launch.settings()
    logs.configure(settings.log_level, settings.log_format)
    for warning in launch.warnings:
        log.warning("%s", warning)
    if os.environ.get("MODEL_INIT_MODE") == "async" and isinstance(settings.path, Path):
        _wait_for(settings.path, settings.load_timeout_s)
    size_native_pools(settings.threads_per_worker)
    os.environ.setdefault("PYTHONUNBUFFERED", "1")  # So that a child's print shows at once.
    source = make_source(settings)

    from tensorgate.cli.banner import announce
    from tensorgate.server import main as server

    server.serve(settings, source, lambda *served: announce(settings, *served))


def _wait_for(path: Path, timeout_s: float) -> None:
    """With an oci:// model, KServe links the folder in after the server has started."""
    if not path.exists():
        log.info("waiting up to %g s for %s (MODEL_INIT_MODE)", timeout_s, path)
    due = time.monotonic() + timeout_s
    while not path.exists() and time.monotonic() < due:
        time.sleep(0.1)


def _open_standard_streams() -> None:
    """If one was closed, a socket would take its number, and a client would get the log."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


class Command(click.Command):
    """A command that ends with a plain message, and no traceback, if a setting is wrong."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ConfigError as error:
            logs.flush()  # The message comes last, and may point to the lines above it.
            raise click.ClickException(str(error)) from None


class _ForeignCommand(Command):
    """Another server's command. A flag in `abbreviated` may be given by a unique prefix."""

    abbreviated: Collection[str] = ()

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, list(map(self._in_full, args)))

    def _in_full(self, argument: str) -> str:
        start, equals, value = argument.partition("=")
        flags = [x for x in self.abbreviated if start.startswith("--") and x.startswith(start)]
        is_known = any(start in parameter.opts for parameter in self.params)
        return flags[0] + equals + value if len(flags) == 1 and not is_known else argument


def _typo(flag: str, known: set[str]) -> str:
    """Stricter than for names, as many real flags resemble each other."""
    close = difflib.get_close_matches(flag, known, n=1, cutoff=0.9)
    return f" (did you mean {close[0]}?)" if close else ""


def command_for(
    name: str,
    summary: str,
    flags: Sequence[click.Option],
    no_meaning: Mapping[str, str],
    translate: Callable[[dict[str, Any], Launch], None],
    make_source: Callable[[dict[str, Any], Settings], "Source"],
    abbreviated: Collection[str] = (),
) -> click.Command:
    """A command that takes another server's `flags` as well as ours, and warns of any others.

    `no_meaning` gives the reason why a flag is ignored, by the start of its name.
    """
    theirs = {option for flag in flags for option in flag.opts}
    ours = [x for x in setting_options() if x.name not in _SERVE_ONLY and not theirs & {*x.opts}]

    def main(ignored: tuple[str, ...], **values: Any) -> None:
        foreign = {
            flag.opts[0].lstrip("-"): value
            for flag in flags
            if (value := values.pop(flag.name or "")) not in (None, ())
        }
        launch = Launch(given(values))
        translate(foreign, launch)

        def source(settings: Settings) -> "Source":
            for flag in dict.fromkeys(x.partition("=")[0] for x in ignored if x.startswith("-")):
                reasons = [why for key, why in no_meaning.items() if flag[2:].startswith(key)]
                why = f": {reasons[0]}" if reasons else _typo(flag, theirs)
                log.warning("%s has no meaning here%s", flag, why)
            return make_source(foreign, settings)

        run(launch, source)

    command = _ForeignCommand(
        name,
        {"ignore_unknown_options": True},
        main,
        [*flags, *ours, click.Argument(["ignored"], nargs=-1, metavar="")],
        help=summary,
        epilog="Where the original has another default than one of ours shown here, it is used.",
    )
    command.abbreviated = abbreviated
    return click.version_option(package_name="tensorgate")(command)
