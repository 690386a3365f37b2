"""`tensorgate triton`: the flags of `tritonserver`, translated into our settings."""

from typing import TYPE_CHECKING, Any

import click

from tensorgate.cli.launch import Launch, command_for
from tensorgate.cli.options import foreign_flag
from tensorgate.config.settings import Settings
from tensorgate.errors import ConfigError
from tensorgate.storage.url import path_or_url

if TYPE_CHECKING:
    from tensorgate.repository.catalog import Source

_A_DAY_S = 86_400
_GRPC_PORT = 8001
_PORT = click.IntRange(0, 65535)
_USE_KEYS = "use --api-keys-file and --admin-keys-file"
_RESTRICTED = f"--grpc-restricted-protocol is not supported; {_USE_KEYS} in its place"

# Ignoring these would open restricted routes, or serve another config.
_REFUSED = {
    "http-restricted-api": _USE_KEYS,
    "model-config-name": "copy that config to config.pbtxt",
}
_GRPC_OPTIONS = {
    "grpc-keepalive-time": "grpc.keepalive_time_ms",
    "grpc-keepalive-timeout": "grpc.keepalive_timeout_ms",
    "grpc-keepalive-permit-without-calls": "grpc.keepalive_permit_without_calls",
    "grpc-http2-max-pings-without-data": "grpc.http2.max_pings_without_data",
    "grpc-http2-min-recv-ping-interval-without-data": (
        "grpc.http2.min_ping_interval_without_data_ms"
    ),
    "grpc-http2-max-ping-strikes": "grpc.http2.max_ping_strikes",
    "grpc-max-connection-age": "grpc.max_connection_age_ms",
    "grpc-max-connection-age-grace": "grpc.max_connection_age_grace_ms",
}
_GRPC_TLS_FILES = {
    "grpc-server-cert": "grpc_tls_cert",
    "grpc-server-key": "grpc_tls_key",
    "grpc-root-cert": "grpc_tls_client_ca",
}
_COMPRESSION = "grpc-infer-response-compression-level"
_LEVELS = ["none", "low", "medium", "high"]
_FLAGS = [
    foreign_flag("model-repository", str, "A folder or URL.  [repeatable]", multiple=True),
    foreign_flag("model-store", str, "The same as --model-repository.", multiple=True),
    foreign_flag("repository-poll-secs", click.FloatRange(min=0), "0 is never.  [default: 15]"),
    foreign_flag("http-address", str, "[default: 0.0.0.0]"),
    foreign_flag("allow-http", bool, "Open the HTTP port.  [default: true]"),
    foreign_flag("allow-grpc", bool, "Open the gRPC port, 8001.  [default: true]"),
    foreign_flag("grpc-address", str, "[default: the HTTP address]"),
    foreign_flag("grpc-use-ssl", bool, "Use TLS for gRPC."),
    foreign_flag("grpc-use-ssl-mutual", bool, "Use TLS for gRPC, and check clients' certificates."),
    *(foreign_flag(name, str, "A PEM file.") for name in _GRPC_TLS_FILES),
    foreign_flag(_COMPRESSION, click.Choice(_LEVELS, case_sensitive=False), "[default: none]"),
    *(
        foreign_flag(name, bool if "permit" in name else int, f"Sets {option}.")
        for name, option in _GRPC_OPTIONS.items()
    ),
    foreign_flag("grpc-header-forward-pattern", str, "Metadata that become request parameters."),
    foreign_flag("grpc-restricted-protocol", str, f"Not supported; {_USE_KEYS}."),
    foreign_flag("allow-client-shm", bool, "The same as --allow-shared-memory."),
    foreign_flag("allow-metrics", bool, "Open the metrics port.  [default: true]"),
    foreign_flag("metrics-port", _PORT, "[default: 8002]"),
    foreign_flag("metrics-address", str, "[default: the HTTP address]"),
    foreign_flag("exit-on-error", bool, "End if a model fails to load at start.  [default: true]"),
    foreign_flag("strict-readiness", bool, "Ready only if every model is.  [default: true]"),
    foreign_flag("exit-timeout-secs", click.FloatRange(min=0), "[default: 30]"),
    foreign_flag("cache-config", str, "local,size=BYTES: each response cache.", multiple=True),
    foreign_flag("response-cache-byte-size", str, "The same as --response-cache-size."),
    foreign_flag("log-verbose", str, "Anything but 0 logs at the debug level."),
    foreign_flag("log-format", str, "plain or json; Triton's own formats give plain."),
    *(foreign_flag(name, str, f"Not supported; {fix}.") for name, fix in _REFUSED.items()),
]
# Triton's and ours.
_SHARED_FLAGS = ("--model-control-mode", "--load-model", "--http-port", "--grpc-port")
_RENAMED = {
    "repository-poll-secs": "poll_interval_s",
    "http-address": "host",
    "allow-http": "allow_http",
    "grpc-address": "grpc_host",
    "allow-client-shm": "allow_shared_memory",
    "metrics-port": "metrics_port",
    "metrics-address": "metrics_host",
    "exit-on-error": "exit_on_error",
    "strict-readiness": "strict_readiness",
}
_ONE_LOOP = "requests share one event loop; for more cores, use --workers"
_NO_MEANING = {
    **dict.fromkeys(("http-thread-count", "grpc-infer-thread-count", "reuse-grpc-port"), _ONE_LOOP),
    "strict-model-config": "a config is always completed from its model",
    "disable-auto-complete-config": "a config is always completed from its model",
    "cache-directory": "the response cache is built in",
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
        grpc_raw_replies=True,
        # Triton lets a load or a call take as long as it takes.
        timeout_s=_A_DAY_S,
        load_timeout_s=_A_DAY_S,
    )
    for name in flags.keys() & _REFUSED:
        raise ConfigError(f"--{name} is not supported; {_REFUSED[name]}")
    chosen = launch.translated
    chosen.update({ours: flags[theirs] for theirs, ours in _RENAMED.items() if theirs in flags})
    problem = _RESTRICTED if "grpc-restricted-protocol" in flags else ""
    if chosen.get("poll_interval_s") == 0:
        del chosen["poll_interval_s"]
        mode = str(launch.own.get("model_control_mode")).lower()
        if mode == "on-demand":
            raise ConfigError("on-demand mode always polls; give --repository-poll-secs above 0")
        if mode == "poll":
            launch.own["model_control_mode"] = "none"
    if not flags.get("allow-grpc", True):
        launch.no_grpc()
    elif launch.offer_grpc(_GRPC_PORT, not flags.get("allow-http", True), problem):
        _translate_grpc(flags, launch)
    if not flags.get("allow-metrics", True):
        chosen["metrics_port"] = None
    _translate_cache(flags, launch)
    if "exit-timeout-secs" in flags:
        chosen["shutdown_timeout_s"] = max(flags["exit-timeout-secs"], 0.001)
    if flags.get("log-verbose", "0").lower() not in ("0", "false"):
        chosen["log_level"] = "debug"
    if "log-format" in flags:
        chosen["log_format"] = "json" if flags["log-format"].lower() == "json" else "plain"


def _translate_cache(flags: dict[str, Any], launch: Launch) -> None:
    size = flags.get("response-cache-byte-size")
    for entry in flags.get("cache-config", ()):
        setting, _, value = entry.partition("=")  # The value may be a password.
        if setting == "local,size":
            size = value
        else:
            launch.warnings.append(
                f"--cache-config {setting} has no meaning here: answers are cached in memory"
            )
    if size is not None:
        launch.translated["response_cache_size"] = size
    if size not in (None, "0"):
        launch.warnings.append(
            f"each version that has a response cache may keep {size} bytes; in Triton they share it"
        )


def _translate_grpc(flags: dict[str, Any], launch: Launch) -> None:
    chosen = launch.translated
    is_mutual = flags.get("grpc-use-ssl-mutual", False)
    uses_tls = is_mutual or flags.get("grpc-use-ssl", False)
    for name, setting in _GRPC_TLS_FILES.items():
        if is_mutual if name == "grpc-root-cert" else uses_tls:
            if not flags.get(name):
                raise ConfigError(f"TLS for gRPC needs --{name}")
            chosen[setting] = flags[name]
        elif name in flags:
            switch = "--grpc-use-ssl-mutual" if name == "grpc-root-cert" else "--grpc-use-ssl"
            launch.warnings.append(f"--{name} has no effect without {switch}")
    numbers = {option: int(flags[name]) for name, option in _GRPC_OPTIONS.items() if name in flags}
    for option in ("grpc.max_connection_age_ms", "grpc.max_connection_age_grace_ms"):
        if numbers.get(option) == 0:  # To Triton, that is no limit.
            del numbers[option]
    if _COMPRESSION in flags:
        numbers["grpc.default_compression_level"] = _LEVELS.index(flags[_COMPRESSION])
    launch.add_grpc_options(f"{option}={number}" for option, number in numbers.items())
    if pattern := flags.get("grpc-header-forward-pattern"):
        chosen["grpc_forward_headers"] = f"(?i){pattern}"


def _source(flags: dict[str, Any], settings: Settings) -> "Source":
    from tensorgate.repository.triton import TritonRepositories

    paths = [*flags.get("model-repository", ()), *flags.get("model-store", ())]
    locations = list(map(path_or_url, paths)) or ([settings.path] if settings.path else [])
    if not locations:
        raise ConfigError("give --model-repository")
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
