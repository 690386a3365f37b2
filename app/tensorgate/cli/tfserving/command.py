"""The flags of `tensorflow_model_server`."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tensorgate.cli.launch import Launch, command_for
from tensorgate.cli.options import foreign_flag
from tensorgate.config.settings import Settings
from tensorgate.errors import ConfigError
from tensorgate.runtimes.tensorflow.monitoring import read_metrics_path
from tensorgate.runtimes.tensorflow.ssl_config import read_tls_settings
from tensorgate.storage.url import path_or_url
from tensorgate.util.text import how_to_install

if TYPE_CHECKING:
    from tensorgate.repository.catalog import Source

log = logging.getLogger("tensorgate")

_GRPC_PORT = 8500
_DOCKER_PORT = 8501
_NO_ALTS = "--use_alts_credentials is not supported; use --ssl_config_file in its place"
_COUNT = click.IntRange(min=0)
_FILE = click.Path(dir_okay=False)

_FLAGS = [
    foreign_flag("rest_api_port", click.IntRange(0, 65535), "The REST port; 0 is none."),
    foreign_flag("port", click.IntRange(0, 65535), "The gRPC port; 0 is none.  [default: 8500]"),
    foreign_flag("grpc_socket_path", str, "A UNIX socket for gRPC."),
    foreign_flag("grpc_channel_arguments", str, "Comma-separated, each as KEY=VALUE."),
    foreign_flag("ssl_config_file", _FILE, "Certificates and a key for gRPC."),
    foreign_flag("use_alts_credentials", bool, "Not supported; use --ssl_config_file."),
    foreign_flag("enable_grpc_healthcheck_service", bool, "It is always on."),
    foreign_flag("enable_serialization_as_tensor_content", bool, "Reply with tensor_content."),
    foreign_flag("model_name", str, "The one model's name."),
    foreign_flag("model_base_path", str, "The folder or URL that holds its versions."),
    foreign_flag("model_config_file", _FILE, "Several models; overrides the two flags above."),
    foreign_flag("model_config_file_poll_wait_seconds", _COUNT, "0 reads the file once."),
    foreign_flag("file_system_poll_wait_seconds", int, "0 scans for versions once.  [default: 1]"),
    foreign_flag("allow_version_labels_for_unavailable_models", bool, "Skip labels not served."),
    foreign_flag("enable_batching", bool, "Merge waiting requests."),
    foreign_flag("batching_parameters_file", _FILE, "Batch size, delay and queue."),
    foreign_flag("monitoring_config_file", _FILE, "Where to serve TF-Serving's metrics."),
    foreign_flag("rest_api_timeout_in_ms", click.IntRange(min=1), "[default: 30000]"),
    foreign_flag("rest_api_enable_cors_support", bool, "Allow pages of any origin."),
    foreign_flag("tensorflow_session_parallelism", _COUNT, "Sets both of the next two."),
    foreign_flag("tensorflow_intra_op_parallelism", _COUNT, "Threads within an operation."),
    foreign_flag("tensorflow_inter_op_parallelism", _COUNT, "Operations at once."),
    foreign_flag("per_process_gpu_memory_fraction", click.FloatRange(0, 1), "0 grows as needed."),
    foreign_flag("saved_model_tags", str, "Comma-separated.  [default: serve]"),
    foreign_flag("enable_model_warmup", bool, "Replay the warm-up records.  [default: true]"),
    foreign_flag("num_request_iterations_for_warmup", _COUNT, "[default: 1]"),
    foreign_flag("max_num_load_retries", _COUNT, "[default: 5]"),
    foreign_flag("load_retry_interval_micros", int, "[default: 60000000]"),
]
_ONE_LOOP = "requests share one event loop; for more cores, use --workers"
_NO_MEANING = {
    "grpc_max_threads": _ONE_LOOP,
    "rest_api_num_threads": _ONE_LOOP,
    "num_load_threads": "the loads of one process take turns",
    "num_unload_threads": "models always unload side by side",
}


def _translate(flags: dict[str, Any], launch: Launch) -> None:
    launch.defaults.update(
        host="0.0.0.0", timeout_s=30, max_json_size="100MiB", load_retries=5, poll_interval_s=1
    )
    if {"MODEL_NAME", "MODEL_BASE_PATH"} & os.environ.keys():  # As upstream's image does.
        name = os.environ.get("MODEL_NAME", "model")
        flags.setdefault("model_name", name)
        flags.setdefault(
            "model_base_path", f"{os.environ.get('MODEL_BASE_PATH', '/models')}/{name}"
        )
        launch.defaults["http_port"] = _DOCKER_PORT
    has_rest = _choose_rest_port(flags, launch)
    if not _translate_grpc(flags, launch, has_rest) and not has_rest:
        raise ConfigError(
            "there is no REST port, and gRPC is not served, so nothing would answer; "
            f"add --rest_api_port={_DOCKER_PORT}, or, for gRPC, {how_to_install('grpc')}"
        )
    _choose_polling(flags, launch)
    chosen = launch.translated
    if "rest_api_timeout_in_ms" in flags:
        chosen["timeout_s"] = flags["rest_api_timeout_in_ms"] / 1000
    if flags.get("rest_api_enable_cors_support"):
        chosen["cors_origins"] = ["*"]
    if "max_num_load_retries" in flags:
        chosen["load_retries"] = flags["max_num_load_retries"]
    if "load_retry_interval_micros" in flags:
        chosen["load_retry_interval_s"] = max(0, flags["load_retry_interval_micros"]) / 1e6
    if flags.get("monitoring_config_file"):
        chosen["tfserving_metrics_path"] = read_metrics_path(Path(flags["monitoring_config_file"]))


def _translate_grpc(flags: dict[str, Any], launch: Launch, has_rest: bool) -> bool:
    """Returns whether gRPC is served."""
    port, socket_path = flags.get("port", _GRPC_PORT), flags.get("grpc_socket_path")
    is_wanted = port or socket_path or launch.is_set("grpc_port") or launch.is_set("grpc_socket")
    is_asked_for = "port" in flags or bool(socket_path) or not has_rest
    problem = _NO_ALTS if flags.get("use_alts_credentials") else ""
    if not is_wanted or not launch.offer_grpc(port or None, is_asked_for, problem):
        return False
    chosen = launch.translated
    if "port" in flags:
        chosen["grpc_port"] = port or None
    if socket_path:
        chosen["grpc_socket"] = socket_path
    if flags.get("ssl_config_file"):
        chosen.update(read_tls_settings(Path(flags["ssl_config_file"])))
    if flags.get("enable_serialization_as_tensor_content"):
        chosen["tfserving_tensor_content"] = True
    launch.add_grpc_options([flags.get("grpc_channel_arguments", "")])
    return True


def _choose_rest_port(flags: dict[str, Any], launch: Launch) -> bool:
    """Returns whether there is one."""
    if flags.get("rest_api_port"):
        launch.translated["http_port"] = flags["rest_api_port"]
    elif not launch.is_set("http_port") and (
        "rest_api_port" in flags or "http_port" not in launch.defaults
    ):
        launch.translated["allow_http"] = False
        return False
    return True


def _choose_polling(flags: dict[str, Any], launch: Launch) -> None:
    """One poll does both jobs, as often as the more frequent of them is asked for."""
    for_versions = flags.get("file_system_poll_wait_seconds", 1)
    for_config = flags.get("model_config_file_poll_wait_seconds", 0)
    intervals = [seconds for seconds in (for_versions, for_config) if seconds > 0]
    if not intervals:
        launch.translated["model_control_mode"] = "none"
    elif min(intervals) > 1:
        launch.translated["poll_interval_s"] = min(intervals)


def _source(flags: dict[str, Any], settings: Settings) -> "Source":
    from tensorgate.cli.tfserving.source import BasePaths, ModelConfigFile
    from tensorgate.runtimes.tensorflow.config_files import ModelEntry, read_batching

    overrides = _saved_model_options(flags)
    batching_file = flags.get("batching_parameters_file")
    if flags.get("enable_batching"):
        overrides |= read_batching(Path(batching_file) if batching_file else None)
    elif batching_file:
        raise ConfigError("--batching_parameters_file needs --enable_batching")
    allows_absent = flags.get("allow_version_labels_for_unavailable_models", False)
    if flags.get("model_config_file"):
        return ModelConfigFile(
            Path(flags["model_config_file"]),
            flags.get("model_config_file_poll_wait_seconds", 0),
            allows_absent,
            overrides,
            settings,
        )
    base_path = flags.get("model_base_path")
    if not base_path:
        raise ConfigError("give --model_base_path, --model_config_file, or MODEL_NAME")
    entry = ModelEntry(path_or_url(base_path), {})
    return BasePaths(
        {flags.get("model_name", "default"): entry}, overrides, settings, allows_absent
    )


def _saved_model_options(flags: dict[str, Any]) -> dict[str, Any]:
    from tensorgate.config.model_toml import SavedModelOptions

    both = flags.get("tensorflow_session_parallelism")
    passes = flags.get("num_request_iterations_for_warmup") or None
    options: dict[str, Any] = {
        "tags": flags["saved_model_tags"].split(",") if flags.get("saved_model_tags") else None,
        "intra_op_threads": both or flags.get("tensorflow_intra_op_parallelism"),
        "inter_op_threads": both or flags.get("tensorflow_inter_op_parallelism"),
        "gpu_memory_fraction": flags.get("per_process_gpu_memory_fraction"),
        "warmup_passes": passes if flags.get("enable_model_warmup", True) else 0,
    }
    given = {name: value for name, value in options.items() if value is not None}
    return {"saved_model": SavedModelOptions(**given)} if given else {}


command = command_for(
    "tfserving",
    "Serve with tensorflow_model_server's flags, variables and config files.",
    _FLAGS,
    _NO_MEANING,
    _translate,
    _source,
)
