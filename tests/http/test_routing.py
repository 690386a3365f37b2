"""Keys, CORS, limits and metrics hold on every inference route."""

import json

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from tensorgate import create_app
from tests.http.fixtures import ECHO, INFER, PREDICT, ROWS, TENSORS, total
from tests.support import write_model

ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    repository = tmp_path_factory.mktemp("routing")
    write_model(repository, "echo", ECHO)
    app = create_app(repository, api_keys="k", cors_origins=f"{ORIGIN}/", max_json_size=1000)
    headers = {"Authorization": "Bearer k", "Origin": ORIGIN, "X-Request-ID": "r1"}
    with TestClient(app, headers=headers) as client:
        yield client


@pytest.mark.parametrize(("path", "document"), [(PREDICT, ROWS), (INFER, TENSORS)])
@pytest.mark.parametrize(
    ("status", "version", "tail", "headers"),
    [
        (200, "echo", "", {}),
        (200, "echo/versions/01", "", {"Accept-Encoding": "gzip"}),
        (400, "echo", "]", {}),
        (401, "echo", "", {"Authorization": "Bearer other"}),
        (404, "echo/versions/2", "", {}),
        (413, "echo", " " * 1000, {}),
        (415, "echo", "", {"Content-Encoding": "br"}),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_each_outcome_is_counted_and_readable_by_a_page(
    client, path, document, status, version, tail, headers
):
    before = total(client, "tensorgate_requests_total", status=str(status))
    content = json.dumps(document) + tail
    reply = client.post(path.replace("echo", version), content=content, headers=headers)
    assert reply.status_code == status
    assert total(client, "tensorgate_requests_total", status=str(status)) == before + 1
    assert reply.headers["access-control-allow-origin"] == ORIGIN
    assert reply.headers["x-request-id"] == "r1"


def test_a_refused_post_counts_only_on_an_inference_route(client):
    before = total(client, "tensorgate_requests_total", status="401")
    for path in ("/v1/models/echo:explain", "/other:thing", "/v2/repository/index"):
        assert client.post(path, headers={"Authorization": ""}).status_code == 401
    assert total(client, "tensorgate_requests_total", status="401") == before


def test_routes_copied_into_another_app_still_answer(repository):
    write_model(repository, "echo", ECHO)
    app = create_app(repository)
    parent = FastAPI()
    parent.include_router(app.router, prefix="/ml")
    with TestClient(parent) as client:
        assert client.post(f"/ml{PREDICT}", json=ROWS).json() == {"predictions": [1.0]}
        assert client.post("/ml/v1/models:predict", json=ROWS).json() == {"predictions": [1.0]}


@pytest.mark.parametrize(
    "path",
    [
        *("/v2/health/live", "/v2/health/ready", "/v2/models/iris/ready", "/v2/models/iris"),
        *("/v1/models", "/V1/Models/iris/METADATA", "/v2/models/none", "/v2/models/stats"),
        *("/docs", "/openapi.json", "/ui", "/ui/static/main.js"),
    ],
)
def test_head_is_get_without_the_body(demo, path):
    whole, head = demo.http.get(path), demo.http.head(path)
    assert (head.status_code, head.content) == (whole.status_code, b"")
    assert head.headers["content-type"] == whole.headers["content-type"]
    assert int(head.headers["content-length"]) == len(whole.content)


@pytest.mark.parametrize(
    ("origin", "is_allowed"), [(ORIGIN, True), ("https://else.example", False)]
)
def test_a_preflight_needs_no_key_and_admits_only_listed_origins(client, origin, is_allowed):
    headers = {
        "Authorization": "",
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,inference-header-content-length",
    }
    reply = client.options(INFER, headers=headers)
    assert reply.is_success == ("access-control-allow-origin" in reply.headers) == is_allowed


def test_cors_is_off_by_default(demo):
    reply = demo.http.get("/v1/models", headers={"Origin": ORIGIN})
    assert "access-control-allow-origin" not in reply.headers
