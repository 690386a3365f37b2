"""A web page of another origin cannot load or unload a model."""

import pytest
from fastapi.testclient import TestClient

from tensorgate import create_app
from tests.http.fixtures import ECHO, PREDICT, ROWS
from tests.support import write_model

LISTED = "https://console.example"


def explicit(repository, **settings):
    write_model(repository, "echo", ECHO)
    app = create_app(repository, model_control_mode="explicit", load_model="echo", **settings)
    return TestClient(app, base_url="http://models.example:8000")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Origin": "http://models.example:8000"}, 200),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Origin": LISTED.upper()}, 200),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "http://models.example:9000", "Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_who_may_unload_and_load(repository, headers, status):
    with explicit(repository, cors_origins=["*", f"{LISTED}/"]) as client:
        unloading = client.post("/v2/repository/models/echo/unload", headers=headers)
        assert unloading.status_code == status
        assert client.post(PREDICT, json=ROWS, headers=headers).is_success == (status == 403)
        assert client.post("/v2/repository/models/echo/load", headers=headers).status_code == status


def test_a_page_that_has_an_admin_key_may(repository):
    with explicit(repository, cors_origins="*", admin_keys="k") as client:
        path, page = "/v2/repository/models/echo/unload", {"Origin": "https://other.example"}
        assert client.post(path, headers=page).status_code == 401
        assert client.post(path, headers={**page, "Authorization": "Bearer k"}).status_code == 200
