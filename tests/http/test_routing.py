"""Keys, CORS, limits and metrics hold alike on the shortcut and on FastAPI's routes."""

import json
from unittest.mock import patch

import pytest
from fastapi.testclient import TestClient

from tensorgate import create_app
from tensorgate.http import shortcut
from tests.http.fixtures import ECHO, INFER, PREDICT, ROWS, TENSORS, total
from tests.support import write_model

ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    repository = tmp_path_factory.mktemp("shortcut")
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
def test_both_ways_in_give_the_same(client, path, document, status, version, tail, headers):
    def send():
        before = total(client, "tensorgate_requests_total", status=str(status))
        content = json.dumps(document) + tail
        reply = client.post(path.replace("echo", version), content=content, headers=headers)
        assert total(client, "tensorgate_requests_total", status=str(status)) == before + 1
        assert reply.headers["access-control-allow-origin"] == ORIGIN
        return reply.status_code, reply.headers, reply.content

    assert shortcut.match_route(path.replace("echo", version))
    direct = send()
    assert direct[0] == status
    with patch.object(shortcut, "match_route", return_value=None):
        assert send() == direct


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
