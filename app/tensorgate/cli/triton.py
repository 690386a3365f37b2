"""`tensorgate triton`: the flags of `tritonserver`, translated into our settings."""

import logging
from typing import TYPE_CHECKING, Any

import click

from tensorgate.cli.launch import Launch, command_for
from tensorgate.cli.options import foreign_flag
from tensorgate.config.settings import Settings
from tensorgate.errors import ConfigError
from tensorgate.storage.url import path_or_url

if TYPE_CHECKING:
    from tensorgate.repository.scan import Source

log = logging.getLogger("tensorgate")

_A_DAY_S = 86_400
_PORT = click.IntRange(0, 65535)

# Ignoring these would open restricted routes, or serve another config.
_REFUSED = {
    "http-restricted-api": "use --api-keys-file and --admin-keys-file",
    "model-config-name": "copy that config to config.pbtxt",
}
_FLAGS = [
    foreign_flag("model-repository", str, "A folder or URL.  [repeatable]", multiple=True),
    foreign_flag("model-store", str, "The same as --model-repository.", multiple=True),
    foreign_flag("repository-poll-secs", click.FloatRange(min=0.01), "[default: 15]"),
    foreign_flag("http-address", str, "[default: 0.0.0.0]"),
    foreign_flag("allow-http", bool, "Must be true."),
    foreign_flag("allow-grpc", bool, "gRPC is not served; false only silences the notice."),
    foreign_flag("allow-metrics", bool, "Open the metrics port.  [default: true]"),
    foreign_flag("metrics-port", _PORT, "[default: 8002]"),
    foreign_flag("metrics-address", str, "[default: the HTTP address]"),
    foreign_flag("exit-on-error", bool, "End if a model fails to load at start.  [default: true]"),
    foreign_flag("strict-readiness", bool, "Ready only if every model is.  [default: true]"),
    foreign_flag("exit-timeout-secs", click.FloatRange(min=0), "[default: 30]"),
    foreign_flag("log-verbose", str, "Anything but 0 logs at the debug level."),
    foreign_flag("log-format", str, "plain or json; Triton's own formats give plain."),
    *(foreign_flag(name, str, f"Not supported; {fix}.") for name, fix in _REFUSED.items()),
]
_SHARED_FLAGS = ("--model-control-mode", "--load-model", "--http-port")  # Triton's and ours.
_RENAMED = {
    "repository-poll-secs": "poll_interval_s",
    "http-address": "host",
    "metrics-port": "metrics_port",
    "metrics-address": "metrics_host",
    "exit-on-error": "exit_on_error",
    "strict-readiness": "strict_readiness",
}
_NO_MEANING = {
    "http-thread-count": "requests share one event loop; for more cores, use --workers",
    "strict-model-config": "a config is always completed from its model",
    "disable-auto-complete-config": "a config is always completed from its model",
    "trace-": "for traces, see --tracing",
}


def _translate(flags: dict[str, Any], launch: Launch) -> None:
    launch.defaults.update(
        host="0.0.0.0",
        model_control_mode="none",
        poll_interval_s=15,
        exit_on_error=True,
        strict_readiness=True,
        metrics_port=8002,
        triton_metrics=True,
        # Triton lets a load or a call take as long as it takes.
        timeout_s=_A_DAY_S,
        load_timeout_s=_A_DAY_S,
    )
    for name in flags.keys() & _REFUSED:
        raise ConfigError(f"--{name} is not supported; {_REFUSED[name]}")
    chosen = launch.translated
    chosen.update({ours: flags[theirs] for theirs, ours in _RENAMED.items() if theirs in flags})
    if not flags.get("allow-http", True):
        raise ConfigError("--allow-http=false would leave nothing to answer: gRPC is not served")
    if not flags.get("allow-metrics", True):
        chosen["metrics_port"] = None
    if "exit-timeout-secs" in flags:
        chosen["shutdown_timeout_s"] = max(flags["exit-timeout-secs"], 0.001)
    if flags.get("log-verbose", "0").lower() not in ("0", "false"):
        chosen["log_level"] = "debug"
    if "log-format" in flags:
        chosen["log_format"] = "json" if flags["log-format"].lower() == "json" else "plain"


def _source(flags: dict[str, Any], settings: Settings) -> "Source":
    from tensorgate.repository.triton import TritonRepositories

    paths = [*flags.get("model-repository", ()), *flags.get("model-store", ())]
    locations = list(map(path_or_url, paths)) or ([settings.path] if settings.path else [])
    if not locations:
        raise ConfigError("give --model-repository")
    if flags.get("allow-grpc", True):
        log.warning("gRPC is not served; clients must use HTTP")
    return TritonRepositories(locations, settings)


command = command_for(
    "triton",
    "Serve Triton's model repositories, with tritonserver's flags.",
    _FLAGS,
    _NO_MEANING,
    _translate,
    _source,
    abbreviated=[*(flag.opts[0] for flag in _FLAGS), *_SHARED_FLAGS],
)
