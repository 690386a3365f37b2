"""What a real server logs about requests."""

import json

import pytest

from tests.http.fixtures import RAISES
from tests.support import write_model

FORGED = "oops\n2030-01-01T00:00:00.000Z ERROR forged \x1b[31m"


@pytest.fixture
def log_of(serve, repository):
    def run(*arguments):
        write_model(repository, "raises", RAISES)
        server = serve(repository, *arguments)
        path, body = "/v1/models/raises:predict", {"instances": [FORGED]}
        replies = [
            server.http.post(path, json=body, headers={"X-Request-ID": sent})
            for sent in ("mine-1", "not plain", "x" * 129)
        ]
        server.http.get("/a%0Aforged?key=hidden")
        server.stop()
        return server.log, [reply.headers["x-request-id"] for reply in replies]

    return run


def test_json_logs_with_the_access_log(log_of):
    log, ids = log_of("--log-format=json", "--access-log")
    assert ids[0] == "mine-1"
    assert len({*ids, "not plain", "x" * 129}) == 5
    records = list(map(json.loads, log.splitlines()))
    errors = [record for record in records if record["level"] == "error"]
    assert [record["request_id"] for record in errors] == ids
    assert "model.py" in errors[0]["trace"]
    *failed, unrouted = [record for record in records if record["logger"] == "tensorgate.access"]
    assert [(x["request_id"], x["status"]) for x in failed] == [(each, 500) for each in ids]
    assert (unrouted["method"], unrouted["path"], unrouted["status"]) == ("GET", "/a\nforged", 404)
    assert "hidden" not in log


def test_plain_logs_cannot_be_forged_and_have_no_access_log_by_default(log_of):
    log, _ = log_of()
    assert 'request_id="mine-1"' in log
    assert "\x1b" not in log
    assert "\n2030" not in log
    assert "status=" not in log
