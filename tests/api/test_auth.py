import pytest
from fastapi.testclient import TestClient

from tensorgate import create_app
from tests.http.fixtures import ECHO, PREDICT, ROWS
from tests.support import eventually, write_model

LOAD = "/v2/repository/models/echo/load"
UNLOAD = "/v2/repository/models/echo/unload"


def serving(repository, **keys):
    write_model(repository, "echo", ECHO)
    return TestClient(create_app(repository, model_control_mode="explicit", load_model="*", **keys))


def status(client, key, path=PREDICT):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return client.post(path, json=ROWS, headers=headers).status_code


def test_only_probes_and_the_api_s_description_are_open(repository):
    with serving(repository, api_keys="k") as client:
        opened = set()
        for template, methods in client.get("/openapi.json").json()["paths"].items():
            path = template.format(name="echo", version="1", label="ready", region="r")
            for method in methods:
                reply = client.request(method, path)
                assert (methods[method].get("security") != []) == (reply.status_code == 401)
                if reply.status_code == 401:
                    assert reply.headers["www-authenticate"] == "Bearer"
                else:
                    opened.add((path, reply.status_code))
        probes = [
            "health/live",
            "health/ready",
            "models/echo/ready",
            "models/echo/versions/1/ready",
        ]
        assert opened == {("/ping", 200), *((f"/v2/{probe}", 200) for probe in probes)}
        assert "'echo'" not in client.get("/v2/models/ech/ready").text


def test_any_listed_key_is_taken_and_nothing_like_one(repository, monkeypatch):
    monkeypatch.setenv("TENSORGATE_API_KEYS", "old, new")
    with serving(repository) as client:
        assert [status(client, key) for key in ("old", "new")] == [200, 200]
        assert {status(client, key) for key in ("", " ", "ol", "older", "OLD", "old, new")} == {401}
        for value, expected in [("bearer  old", 200), ("old", 401), ("Basic old", 401)]:
            assert client.get("/v2", headers={"Authorization": value}).status_code == expected


def test_a_key_file_is_read_again(repository, tmp_path, caplog):
    file = tmp_path / "keys.txt"
    file.write_bytes(b"\xef\xbb\xbffirst\r\n\r\n# note\r\n  second \r\n")
    with serving(repository, api_keys_file=file) as client:
        assert [status(client, key) for key in ("first", "second", "# note")] == [200, 200, 401]
        file.write_text("second\nthird")
        eventually(lambda: status(client, "third") == 200)
        assert [status(client, key) for key in ("first", "second")] == [401, 200]
        file.unlink()
        eventually(lambda: status(client, "third") == 200 and "keys stay valid" in caplog.text)
        file.write_text("")
        eventually(lambda: status(client, "third") == 401)
        assert status(client, "") == 401


@pytest.mark.parametrize("content", [None, b"# none\n", "key".encode("utf-16")])
def test_a_useless_key_file_stops_the_start(repository, tmp_path, content):
    if content:
        (tmp_path / "keys.txt").write_bytes(content)
    with pytest.raises(ValueError, match=r"keys\.txt"):
        serving(repository, api_keys_file=tmp_path / "keys.txt")


@pytest.mark.parametrize(
    ("keys", "to_predict", "to_load"),
    [
        ({}, [200, 200, 200], [200, 200, 200]),
        ({"api_keys": "user"}, [401, 200, 401], [401, 403, 401]),
        ({"admin_keys": "admin"}, [200, 200, 200], [401, 401, 200]),
        ({"api_keys": "user", "admin_keys": "admin"}, [401, 200, 200], [401, 403, 200]),
    ],
)
def test_loading_and_unloading_have_keys_of_their_own(repository, keys, to_predict, to_load):
    with serving(repository, **keys) as client:
        for path, expected in [(PREDICT, to_predict), (LOAD, to_load), (UNLOAD, to_load)]:
            assert [status(client, key, path) for key in ("", "user", "admin")] == expected
