"""The server's settings. Each is a flag, a `create_app` argument and a `TENSORGATE_` variable."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from tensorgate.errors import ConfigError
from tensorgate.storage.url import path_or_url
from tensorgate.util.host import available_cpus
from tensorgate.util.text import suggestion


def _split_commas(value: object) -> object:
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return value


_Commas = BeforeValidator(_split_commas)
_AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_PathOrUrl = BeforeValidator(lambda value: path_or_url(value) if isinstance(value, str) else value)
_Names = Annotated[list[str], NoDecode, _Commas]
_Keys = Annotated[list[SecretStr], NoDecode, _Commas]
_Option = Annotated[str, Field(pattern=r"^[^=]+=")]
_Seconds = Annotated[float, Field(gt=0, le=86_400)]
_Size = Annotated[ByteSize, Field(gt=0)]
_ControlMode = Literal["poll", "none", "explicit", "on-demand"]


class Settings(BaseSettings):
    """The settings of one server. They never change, and each local path in them is absolute."""

    model_config = SettingsConfigDict(
        env_prefix="TENSORGATE_",
        env_ignore_empty=True,
        extra="forbid",
        frozen=True,
        protected_namespaces=(),
        use_attribute_docstrings=True,
    )

    path: Annotated[Path | str | None, _PathOrUrl] = None
    """A repository, one model's folder or one model file: a local path, or a URL."""

    demo: bool = False
    """Serve three small built-in models."""

    model_name: str | None = Field(None, pattern=r"^[^/]+$")
    """The name to serve under, when the path is one model."""

    model_control_mode: Annotated[_ControlMode, _AnyCase] = "poll"
    """Follow the files (poll), load once (none), when told (explicit), or when used (on-demand)."""

    load_model: _Names = []
    """In explicit or on-demand mode, a model to load at start; * is all of them."""

    max_loaded_models: int | None = Field(None, ge=1)
    """In on-demand mode, how many models may be loaded at once. The default is no limit."""

    poll_interval_s: _Seconds = 2
    """Time between scans of the repository."""

    load_timeout_s: _Seconds = 600
    """Time for a version to load and warm up."""

    load_retries: int = Field(0, ge=0)
    """How often to try a failed load again though its files have not changed."""

    load_retry_interval_s: float = Field(60, ge=0, le=86_400)
    """Time between those tries."""

    exit_on_error: bool | None = None
    """End the process if any model fails to load at start. Unset, it ends only if none loads."""

    strict_readiness: bool = False
    """Be ready only while every model that is wanted can answer."""

    refuse_pickles: bool = False
    """Refuse model files that can run code as they load, such as model.joblib."""

    trust_hub_code: bool = False
    """Load models from hf:// that can run code as they load, such as model.py."""

    cache_dir: Path | None = None
    """The folder for downloaded models. The default is ~/.cache/tensorgate."""

    cache_size: ByteSize = ByteSize(10 << 30)
    """How much the cache keeps of files that no server is using."""

    host: str = "127.0.0.1"
    """The address to listen on."""

    http_port: int = Field(8000, ge=0, le=65535)
    """The port to listen on; 0 picks a free one."""

    allow_http: bool = True
    """Open that port. Without it, only gRPC answers."""

    grpc_port: int | None = Field(None, ge=0, le=65535)
    """A port for gRPC; 0 picks a free one. It needs the grpc extra."""

    grpc_host: str | None = None
    """That port's address. The default is the host."""

    grpc_raw_replies: bool = False
    """Answer a typed v2 request with raw tensors, as Triton does."""

    grpc_optional: bool = False
    """If that port is taken, warn and go on without it."""

    grpc_socket: Path | None = None
    """A UNIX socket for gRPC. Only the first worker answers on it."""

    grpc_options: Annotated[list[_Option], NoDecode, _Commas] = []
    """One of gRPC's channel arguments, as in grpc.keepalive_time_ms=60000."""

    grpc_forward_headers: re.Pattern[str] | None = None
    """A regular expression. gRPC metadata whose names match it become request parameters."""

    grpc_tls_cert: SecretStr | None = None
    """A certificate chain for gRPC alone, in place of tls_cert_file: a PEM file, or its text."""

    grpc_tls_key: SecretStr | None = None
    """That certificate's private key, in either form, if the chain does not hold it."""

    grpc_tls_client_ca: SecretStr | None = None
    """Authorities, in either form. Every gRPC client must show a certificate that one signed."""

    tfserving_tensor_content: bool = False
    """Answer TF-Serving's Predict with tensor_content, in place of float_val and its like."""

    mindspore_model: str | None = None
    """The model for MindSpore's gRPC requests, which name none. The default is the only one."""

    workers: int = Field(1, ge=1, le=256)
    """Server processes. Each loads every model."""

    threads: int | None = Field(None, ge=1)
    """Native threads for each worker. The default is the CPU quota divided among the workers."""

    max_body_size: _Size = ByteSize(256 << 20)
    """The largest request body, after decompression."""

    max_json_size: _Size = ByteSize(64 << 20)
    """The largest JSON part of a body."""

    max_held_size: _Size = ByteSize(2 << 30)
    """The request bytes that a worker holds at once."""

    response_cache_size: ByteSize = ByteSize(64 << 20)
    """The size of a model's response cache, unless it gives its own. 0 turns every one off."""

    max_queue_size: int = Field(1024, ge=1)
    """Requests that may wait for a version in each worker."""

    max_connections: int | None = Field(None, ge=1)
    """Open connections for each worker. The default is what its limit on open files allows."""

    timeout_s: _Seconds = 60
    """Time for a request, waiting included; and, apart from that, for its upload."""

    client_timeout_s: _Seconds = 20
    """How long a client may stall while it sends a request or reads a reply."""

    keep_alive_s: _Seconds = 75
    """How long an idle connection stays open. Keep it above your load balancer's."""

    stuck_timeout_s: _Seconds = 30
    """How long a call may overrun its timeout, or a worker stay silent, before it is stuck."""

    drain_delay_s: float = Field(0, ge=0, le=86_400)
    """How long to keep accepting requests after SIGTERM, with readiness false."""

    shutdown_timeout_s: _Seconds = 30
    """Time for requests in flight to finish at shutdown."""

    api_keys: _Keys = []
    """Keys that callers send as Authorization: Bearer."""

    api_keys_file: Path | None = None
    """A file of API keys, one a line, read again when it changes."""

    admin_keys: _Keys = []
    """Keys that may also load and unload models."""

    admin_keys_file: Path | None = None
    """A file of admin keys, one a line, read again when it changes."""

    cors_origins: _Names = []
    """An origin whose pages may call the server; * is any."""

    tls_cert_file: Path | None = None
    """A PEM certificate chain. With it, the HTTP and gRPC ports use TLS."""

    tls_key_file: Path | None = None
    """The certificate's private key, if it is in a file of its own."""

    allow_shared_memory: bool = False
    """Let callers pass tensors in POSIX shared memory. They can reach all that the server can."""

    hide_model_errors: bool = False
    """Keep the text of models' exceptions and load failures out of replies."""

    log_level: Annotated[Literal["debug", "info", "warning", "error"], _AnyCase] = "info"
    """The lowest level that is logged."""

    log_format: Annotated[Literal["plain", "json"], _AnyCase] = "plain"
    """The form of log lines."""

    access_log: bool = False
    """Log a line for each request."""

    tfserving_metrics_path: str | None = Field(None, pattern=r"^/[^{}]*$")
    """A path that serves the metrics with TF-Serving's three request series added."""

    triton_metrics: bool = False
    """Add Triton's nv_inference series to the metrics."""

    metrics_port: int | None = Field(None, ge=0, le=65535)
    """A second port, which serves only /metrics."""

    metrics_host: str | None = None
    """That port's address. The default is the host."""

    kserve_status: bool = False
    """Act as a KServe runtime: its v1 status keys and GET /, and model_name only for one model."""

    record_requests: Path | None = None
    """A file in which to keep a sample of the inference requests, for tensorgate compare."""

    record_fraction: float = Field(1, gt=0, le=1)
    """The share of the requests that is recorded."""

    log_predictions: Path | None = None
    """A folder for .jsonl files with each inference request's inputs and outputs."""

    log_predictions_fraction: float = Field(1, gt=0, le=1)
    """The share of the requests that is logged there."""

    record_max_size: _Size | None = None
    """The most that each keeps. By default, the file stops at 64 MiB; the folder holds 1 GiB."""

    tracing: bool | None = None
    """Export OpenTelemetry spans. The default is on if OTEL_EXPORTER_OTLP_ENDPOINT is set."""

    @field_validator("*")
    @classmethod
    def _make_absolute(cls, value: object) -> object:
        """A model may change the working directory. Links stay, so that swapping one is seen."""
        if not isinstance(value, Path):
            return value
        return Path(os.path.expanduser(value)).absolute()  # noqa: PTH111 (it never raises)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.load_model and self.model_control_mode not in ("explicit", "on-demand"):
            raise ValueError("load_model needs model_control_mode to be explicit or on-demand")
        if self.max_loaded_models and not self.is_on_demand:
            raise ValueError("max_loaded_models needs model_control_mode to be on-demand")
        if self.record_fraction < 1 and self.log_predictions and not self.record_requests:
            raise ValueError("record_fraction is for record_requests; set log_predictions_fraction")
        if self.log_predictions_fraction < 1 and not self.log_predictions:
            raise ValueError("log_predictions_fraction needs log_predictions")
        if self.tls_key_file and not self.tls_cert_file:
            raise ValueError("tls_key_file needs tls_cert_file")
        if self.grpc_tls_key and not self.grpc_tls_cert:
            raise ValueError("grpc_tls_key needs grpc_tls_cert")
        if self.grpc_tls_client_ca and not (self.grpc_tls_cert or self.tls_cert_file):
            raise ValueError("grpc_tls_client_ca needs grpc_tls_cert or tls_cert_file")
        if not self.allow_http and not self.has_grpc:
            raise ValueError("with neither HTTP nor gRPC, there would be nothing to answer")
        return self

    @property
    def is_on_demand(self) -> bool:
        return self.model_control_mode == "on-demand"

    @property
    def has_grpc(self) -> bool:
        return self.grpc_port is not None or self.grpc_socket is not None

    @property
    def threads_per_worker(self) -> int:
        return self.threads or max(1, available_cpus() // self.workers)

    @property
    def has_api_keys(self) -> bool:
        return bool(self.api_keys or self.api_keys_file)


def read_settings(**given: Any) -> Settings:
    """Lay `given` over the environment, with errors that a person can act on."""
    for name in given.keys() - Settings.model_fields.keys():
        raise ConfigError(f"unknown setting {name!r}{suggestion(name, Settings.model_fields)}")
    try:
        return Settings(**given)
    except ValidationError as failure:
        problems = []
        for error in failure.errors():
            problem = error["msg"].removeprefix("Value error, ")
            if error["loc"]:
                name = str(error["loc"][0])
                source = name if name in given else f"TENSORGATE_{name.upper()}"
                came = "" if name.endswith("_keys") else f", got {error['input']!r}"
                problem = f"{source}: {problem}{came}"
            problems.append(problem)
        raise ConfigError("; ".join(problems)) from None
