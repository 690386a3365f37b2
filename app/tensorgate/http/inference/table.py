"""The one table of inference routes. The fast path, the ASGI path and OpenAPI all read it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

from starlette.types import Scope

from tensorgate.api.caller import Endpoint
from tensorgate.api.codec_scheduler import LARGE_WORK
from tensorgate.contract import Address, Description, Request
from tensorgate.protocols import verbatim
from tensorgate.protocols.base import Decoder, Reply
from tensorgate.protocols.kserve import generate, infer
from tensorgate.protocols.kserve.reply import InferCall
from tensorgate.protocols.openai.completions import Chat, Completion
from tensorgate.protocols.openai.embeddings import Embeddings, Reranking
from tensorgate.protocols.openai.query import Query
from tensorgate.protocols.tables import request as tables
from tensorgate.protocols.tables.media import formats
from tensorgate.protocols.tfserving import example, predict

V2_MODEL = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
TF_MODEL = [f"/v1/models/{{name}}{tail}" for tail in ("", "/versions/{version}", "/labels/{label}")]
LONGEST_CACHED_PATH = 300

_STREAM_ADVICE = "call it at /v2/models/{name}/generate_stream"
_CSV_WEIGHT = 16
_TF_PATH = re.compile(
    r"/v1/models(?:/([^/:]+)(?:(/versions/|/labels/)([^/:]+))?)?(:[a-z]+|/metadata)?",
    re.IGNORECASE | re.ASCII,
)


@dataclass(frozen=True, slots=True)
class Route:
    """One kind of inference request over HTTP. Each is a POST."""

    paths: Sequence[str]
    """A path with no {name} is for the server's only model, unless the route has a `query`."""

    endpoint: Endpoint[Any, Reply]
    streams: bool = False
    compresses: bool = False
    query: type[Query] | None = None
    """Reads a body that names its model. The endpoint then takes that, in place of the `Body`."""


def _v2(verb: str, decode: Decoder, advice: str = "", **options: Any) -> Route:
    endpoint = Endpoint(decode, "v2", verb, advice)
    return Route([f"{path}/{verb}" for path in V2_MODEL], endpoint, **options)


def _tf(verb: str, decode: Decoder, models: Sequence[str] = TF_MODEL, weight: int = 1) -> Route:
    endpoint = Endpoint(decode, "tfserving", verb, _STREAM_ADVICE, weight)
    return Route([f"{path}:{verb}" for path in models], endpoint)


def _openai(verb: str, query: type[Query]) -> Route:
    paths = [f"/v1/{verb}", f"/openai/v1/{verb}"]
    return Route(paths, Endpoint(query.bind, "openai", verb), query=query)


def _with_tables(route: Route, as_json: tables.AsJson, always_json: bool = False) -> Route:
    """The route, which now also takes and gives CSV and Parquet.

    A model may read the route's JSON bodies itself, and with `always_json` the others too.
    """
    decode_json, protocol = route.endpoint.decode, route.endpoint.protocol
    plain = replace(route.endpoint, decode=verbatim.or_else(protocol, decode_json))

    @lru_cache(maxsize=64)
    def variant_for(content_type: bytes, accept: bytes) -> Endpoint[Any, Reply]:
        came, wanted = formats(content_type, accept)
        if came == "json" and (always_json or not wanted):
            return plain
        wanted = "json" if always_json else wanted
        decode: Decoder = partial(tables.decode, decode_json, as_json, came, wanted)
        if always_json or came == "json":
            decode = verbatim.or_else(protocol, decode, came)
        # Parquet always goes to the side thread: a small body may unpack to much.
        weight = LARGE_WORK if "parquet" in (came, wanted) else _CSV_WEIGHT
        return replace(plain, decode=decode, weight=weight, needs_task=True)

    return replace(route, endpoint=replace(plain, variant_for=variant_for))


def _in_rows(request: Request, description: Description) -> predict.PredictCall:
    return predict.PredictCall(request, in_rows=True)


def _predict(models: Sequence[str]) -> Route:
    return _with_tables(_tf("predict", predict.decode, models), _in_rows)


def _invocations() -> Route:
    endpoint = Endpoint(verbatim.decode_invocation, "mlflow", "invocations", _STREAM_ADVICE)
    return _with_tables(Route(["/invocations"], endpoint), _in_rows, always_json=True)


ROUTES = (
    V2_INFER := _with_tables(
        _v2("infer", infer.decode, _STREAM_ADVICE, compresses=True),
        lambda request, description: InferCall(request, description, ()),
    ),
    V2_GENERATE := _v2("generate", generate.decode),
    V2_GENERATE_STREAM := _v2("generate_stream", generate.decode, streams=True),
    TF_PREDICT := _predict(TF_MODEL),
    TF_PREDICT_ONLY_MODEL := _predict(["/v1/models"]),
    TF_CLASSIFY := _tf("classify", example.decode_classify, weight=16),
    TF_REGRESS := _tf("regress", example.decode_regress, weight=16),
    INVOCATIONS := _invocations(),
    EMBEDDINGS := _openai("embeddings", Embeddings),
    RERANK := _openai("rerank", Reranking),
    CHAT := _openai("chat/completions", Chat),
    COMPLETIONS := _openai("completions", Completion),
)
_PATTERNS = [
    (re.compile(re.sub(r"{(\w+)}", r"(?P<\1>[^/]+)", path)), route, path)
    for route in ROUTES
    for path in route.paths
]


@dataclass(frozen=True)
class RouteMatch:
    """A request's route, and what its path says."""

    route: Route
    pattern: str
    parameters: Mapping[str, str]

    @cached_property
    def address(self) -> Address | None:
        """None for the only model."""
        return address_of(**self.parameters) if self.parameters else None


def match_route(path: str) -> RouteMatch | None:
    return _match(path) if len(path) > LONGEST_CACHED_PATH else _match_cached(path)


def _match(path: str) -> RouteMatch | None:
    path = with_fixed_words_lowered(path)
    for pattern, route, text in _PATTERNS:
        if found := pattern.fullmatch(path):
            return RouteMatch(route, text, found.groupdict())
    return None


_match_cached = lru_cache(maxsize=4096)(_match)


def is_openai(scope: Scope) -> bool:
    """Whether a request's errors take OpenAI's form."""
    path = local_path(scope)
    match = match_route(path)
    return bool(match.route.query) if match else path.startswith("/openai/")


def local_path(scope: Scope) -> str:
    """The path below the prefix that the app is mounted under."""
    path: str = scope["path"]
    prefix = scope.get("root_path")
    return path.removeprefix(prefix) if prefix and path.startswith(prefix + "/") else path


def with_fixed_words_lowered(path: str) -> str:
    """TF-Serving's fixed words match in any case; names and labels do not."""
    if match := _TF_PATH.fullmatch(path):
        name, kind, choice, verb = match.groups("")
        return f"/v1/models{name and '/'}{name}{kind.lower()}{choice}{verb.lower()}"
    return path


def address_of(name: str, version: str | None = None, label: str | None = None) -> Address:
    return Address.of(name, version) if label is None else Address(name, None, label)
