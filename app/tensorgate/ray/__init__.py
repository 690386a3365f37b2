"""Tensorgate as a Ray Serve application. Ray places, routes to and restarts the replicas."""

import inspect
import os
from collections.abc import Collection, Mapping
from importlib.util import find_spec
from typing import Any

from tensorgate.config.settings import Settings, read_settings
from tensorgate.errors import ConfigError
from tensorgate.util.text import how_to_install, quote, suggestion

__all__ = ["build"]

_IN_ITS_PLACE = {
    **dict.fromkeys(
        ("host", "http_port", "allow_http"), "Ray's proxy listens; see Serve's http_options"
    ),
    **dict.fromkeys(
        ("tls_cert_file", "tls_key_file", "keep_alive_s", "max_connections"),
        "Ray's proxy holds the connections; see Serve's http_options",
    ),
    **dict.fromkeys(("metrics_host", "metrics_port"), "a replica has no port of its own"),
    **dict.fromkeys(
        (name for name in Settings.model_fields if name.startswith("grpc_")),
        "gRPC is not served under Ray; use tensorgate serve",
    ),
    "drain_delay_s": "Ray stops routing to a replica before it stops it",
    "path": "call it repository",
    "route_prefix": "give it to serve.run, or beside import_path in a config file",
    "user_config": "give Tensorgate's settings beside repository",
    "workers": "a replica is one process; use num_replicas",
}


def build(args: Mapping[str, Any]) -> Any:
    """Return an application for `serve.run`. This is also an `import_path` for a config file.

    `args` holds `repository`, any of Tensorgate's settings, and any options of `serve.deployment`.
    Raises ValueError if one is wrong. The repository is not opened until a replica starts, since
    it need not be visible from here.
    """
    if find_spec("ray") is None:
        raise ConfigError(f"this needs Ray; {how_to_install('ray')}")
    from ray import serve
    from ray.serve.config import AutoscalingConfig

    from tensorgate.ray.replica import Replica, check_no_shared_memory

    option_names = {x for x in inspect.signature(serve.deployment).parameters if x[0] != "_"}
    _check_names(args, option_names)
    _check_autoscaling(args.get("autoscaling_config"), AutoscalingConfig.model_fields)
    given = _given_settings(args)
    settings = read_settings(**given)
    if settings.demo == bool(given["path"]):
        raise ConfigError(
            "give either repository (a repository, a model's folder or a model file) or demo"
        )
    check_no_shared_memory(settings)
    defaults = {
        "name": "tensorgate",
        # Requests past this wait in Ray, where the batcher cannot see them.
        "max_ongoing_requests": settings.max_queue_size,
        "graceful_shutdown_timeout_s": settings.shutdown_timeout_s,
    }
    options = {name: value for name, value in args.items() if name in option_names}
    try:
        deployment = serve.deployment(Replica, **(defaults | options))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"Ray Serve refuses an option: {error}") from None
    # Only what was given travels, so that the rest comes from the replica's own environment.
    return deployment.bind(given)


def _check_names(args: Mapping[str, Any], option_names: set[str]) -> None:
    if not isinstance(args, Mapping):
        raise ConfigError(f'build takes a dict, as in {{"repository": PATH}}, got {args!r:.80}')
    known = {"repository", *Settings.model_fields, *option_names} - _IN_ITS_PLACE.keys()
    for name in map(str, args):
        if name in _IN_ITS_PLACE:
            raise ConfigError(f"{name} is not an argument of build: {_IN_ITS_PLACE[name]}")
        if name in ("num_cpus", "num_gpus", "memory", "resources", "runtime_env"):
            raise ConfigError(f"{name} belongs inside ray_actor_options")
        if name not in known:
            raise ConfigError(f"unknown argument {quote(name)}{suggestion(name, known)}")


def _check_autoscaling(config: object, known: Collection[str]) -> None:
    """Ray ignores a key that it does not know, and with `max_replica` would stay at one replica."""
    for key in map(str, config) if isinstance(config, Mapping) else ():
        if key not in known:
            raise ConfigError(
                f"autoscaling_config: unknown key {quote(key)}{suggestion(key, known)}"
            )


def _given_settings(args: Mapping[str, Any]) -> dict[str, Any]:
    repository = args.get("repository")
    if not isinstance(repository, str | os.PathLike | None):
        raise ConfigError(f"repository: expected a path or a URL, got {repository!r:.80}")
    given = {name: value for name, value in args.items() if name in Settings.model_fields}
    # These three are always stated, as TENSORGATE_ variables may be meant for the command.
    return {"demo": False, **given, "path": os.fspath(repository or "") or None, "workers": 1}
