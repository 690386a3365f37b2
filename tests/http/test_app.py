"""`create_app`, by itself and mounted in another app."""

import json
import re

import pytest
from fastapi import Depends, FastAPI
from fastapi.security import APIKeyHeader
from fastapi.testclient import TestClient
from pydantic import BaseModel

from tensorgate import create_app
from tests.http.fixtures import ECHO, INFER, PREDICT, RAISES, ROWS, TENSORS
from tests.support import write_model

UNLOADS = """
    def unload(self):
        (self.path / "unloaded").touch()
"""


def test_models_live_as_long_as_the_lifespan(repository):
    folder = write_model(repository, "echo", ECHO + UNLOADS)
    app = create_app(repository, model_control_mode="none")
    assert "lifespan" in TestClient(app).post(PREDICT, json=ROWS).json()["error"]
    for _ in range(2):
        with TestClient(app) as client:
            assert client.post(PREDICT, json=ROWS).json() == {"predictions": [1.0]}
            assert not (folder / "unloaded").exists()
        (folder / "unloaded").unlink()


def test_mounted_under_a_prefix(repository):
    write_model(repository, "echo", ECHO)
    app = create_app(repository, api_keys=["k"])
    parent = FastAPI(lifespan=app.lifespan)
    parent.mount("/ml", app)
    seen = []

    async def note(request, call_next):
        seen.append(request.url.path)
        return await call_next(request)

    app.middleware("http")(note)
    parent.middleware("http")(note)
    with TestClient(parent) as client:
        assert client.post(f"/ml{PREDICT}", json=ROWS).status_code == 401
        assert seen == [f"/ml{PREDICT}"] * 2
        assert client.get("/ml/v2/health/ready").status_code == 200
        page = client.get("/ml/docs").text
        for path in ("openapi.json", "docs/swagger-ui-bundle.js", "ui"):
            assert f'="{path}"' in page
            assert client.get(f"/ml/{path}").status_code == 200
        assert client.get("/ml/openapi.json").json()["servers"] == [{"url": "/ml"}]

        client.headers["Authorization"] = "Bearer k"
        for path in (PREDICT, "/v1/models/echo:Predict", "/v1/models:predict"):
            assert client.post(f"/ml{path}", json=ROWS).json() == {"predictions": [1.0]}
        assert client.post(f"/ml{INFER}", json=TENSORS).json()["outputs"][0]["data"] == [1.0]
        assert client.post(PREDICT, json=ROWS).status_code == 404


def test_wrong_settings_are_refused_at_once(repository):
    with pytest.raises(ValueError, match="belongs to whichever server"):
        create_app(repository, workers=2)
    with pytest.raises(ValueError, match="did you mean 'timeout_s'"):
        create_app(repository, timeout=2)


def test_with_several_models_the_nameless_route_lists_them(demo):
    assert demo.http.get("/v1/models").json() == {"models": ["half_plus_two", "iris", "shout"]}
    reply = demo.http.post("/v1/models:predict", json=ROWS)
    assert reply.status_code == 400
    assert "'half_plus_two', 'iris', 'shout'" in reply.json()["error"]


@pytest.mark.parametrize(
    ("method", "path", "status", "text"),
    [
        ("GET", "/v1/models/iris:predict", 400, "takes POST"),
        ("POST", "/v1/models/iris:classify", 400, "use :predict"),
        ("POST", "/v1/models/iris/labels/new:predict", 400, "unknown label 'new'"),
        ("POST", "/v1/models/irs:predict", 404, "did you mean 'iris'"),
        ("POST", "/v2/models/iris/versions/one/infer", 404, "a version is a number"),
        ("GET", "/v2/models/iris/infer", 405, "POST /v2/models/NAME/infer"),
        ("POST", "/predict", 404, "POST /v1/models/NAME:predict"),
    ],
)
def test_a_wrong_route_says_what_to_do(demo, method, path, status, text):
    reply = demo.http.request(method, path, json={})
    assert (reply.status_code, reply.headers["content-type"]) == (status, "application/json")
    assert text in reply.json()["error"]


def test_hide_model_errors(repository, caplog):
    write_model(repository, "raises", RAISES)
    write_model(repository, "broken", "raise OSError('secret path')")
    with TestClient(create_app(repository, hide_model_errors=True)) as client:
        failed = client.post("/v1/models/raises:predict", json={"instances": ["secret call"]})
        assert failed.status_code == 500
        assert failed.headers["x-request-id"] in failed.json()["error"]
        for reply in (
            failed,
            client.post("/v1/models/broken:predict", json=ROWS),
            client.get("/v1/models/broken"),
            client.get("/v2/models/broken"),
            client.post("/v2/repository/index"),
        ):
            assert "secret" not in reply.text
        assert "expected a string" in client.post("/v1/models/raises:predict", json=ROWS).text
    assert "secret call" in caplog.text
    assert "secret path" in caplog.text


def test_hide_model_errors_covers_the_load_route(repository):
    write_model(repository, "broken", "raise OSError('secret path')")
    app = create_app(repository, hide_model_errors=True, model_control_mode="explicit")
    with TestClient(app) as client:
        reply = client.post("/v2/repository/models/broken/load")
    assert reply.is_error
    assert "secret" not in reply.text


def test_a_programs_own_routes_keep_their_schemas():
    class Error(BaseModel):  # One of ours has this name too.
        number: int

    app = create_app(demo=True)

    @app.post("/mine", dependencies=[Depends(APIKeyHeader(name="X-Mine"))])
    def mine(body: Error) -> Error:
        return body

    document = app.openapi()
    assert app.openapi() == document
    schemas = document["components"]["schemas"]
    assert set(re.findall(r"#/components/schemas/(\w+)", json.dumps(document))) <= schemas.keys()
    assert document["components"]["securitySchemes"].keys() == {"APIKeyHeader", "key"}

    def members(path, status):
        content = document["paths"][path]["post"]["responses"][status]["content"]
        name = content["application/json"]["schema"]["$ref"].rpartition("/")[2]
        return list(schemas[name]["properties"])

    assert members("/mine", "200") == ["number"]
    assert members("/v2/models/{name}/infer", "4XX") == ["error"]
