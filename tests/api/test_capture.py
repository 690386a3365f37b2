"""Recording requests, and replaying what was recorded."""

import gzip
import json
import os
import resource
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from tensorgate import create_app
from tensorgate.cli.compare.request_file import read_requests
from tests.cli.checking import tensorgate
from tests.support import eventually

SHOUT = "/v1/models/shout:predict"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "requests.jsonl"


def shout(client, text, prefix=""):
    assert client.post(prefix + SHOUT, json={"instances": [text]}).status_code == 200


def test_every_kind_of_body_is_kept_exactly_with_no_secret_and_replays(serve, demo, file):
    server = serve("--demo", f"--record-requests={file}", env={"TENSORGATE_API_KEYS": "hush"})
    raw = {"Inference-Header-Content-Length": "0"}
    sent = [
        (SHOUT, '{\r\n"instances": ["Köln\u2028"]}'.encode(), {}),
        (SHOUT, gzip.compress(b'{"instances": ["a"]}'), {"Content-Encoding": "gzip"}),
        ("/v2/models/half_plus_two/infer", struct.pack("<2f", 1, float("nan")), raw),
        ("/v2/models/half_plus_two/generate_stream", b'{"x": 1}', {}),
        ("/v1/models/iris/labels/stable:predict", b'{"instances": [[1, 2, 3, 4]]}', {}),
        ("/v1/models/a%3Fb:predict", b"\xff", {}),
    ]
    assert server.predict("shout", instances=["no key"]).status_code == 401
    secrets = {"Authorization": "Bearer hush", "Cookie": "hush", "X-Token": "hush"}
    server.http.post("/v2/repository/index", headers=secrets)
    for path, body, headers in sent:
        server.http.post(f"{path}?key=hush", content=body, headers=secrets | headers)
    assert server.stop() == 0

    assert [(x.path, x.body) for x in read_requests(file)] == [
        (path, body) for path, body, _ in sent
    ]
    assert b"hush" not in file.read_bytes()
    assert file.stat().st_mode & 0o777 == 0o600
    report = json.loads(tensorgate("compare", demo.url, demo.url, file, "--json").stdout)
    assert report["requests"] == {"total": 6, "same": 5, "different": 0, "refused": 1, "failed": 0}


def test_workers_write_whole_lines_up_to_the_limit(serve, file):
    server = serve("--demo", "--workers=2", f"--record-requests={file}", "--record-max-size=2MB")

    def send(number):
        with httpx.Client(base_url=server.url, trust_env=False, verify=False) as client:
            shout(client, f"{number:02}" * 25_000)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(send, range(60)))
    server.stop()
    texts = {json.loads(request.body)["instances"][0] for request in read_requests(file)}
    assert len(texts) == 39
    assert all(text == text[:2] * 25_000 for text in texts)
    assert file.stat().st_size <= 2_000_000
    assert "it has reached record_max_size" in server.log


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_full_disk_fails_no_request_and_leaves_no_half_line(serve, file):
    server = serve("--demo", f"--record-requests={file}")
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (50_000, 50_000))
    for _ in range(5):
        shout(server.http, "a" * 20_000)
    server.stop()
    assert len(read_requests(file)) == 2
    assert server.log.count("no more requests are recorded") == 1


def test_a_fraction_of_the_requests(file):
    with TestClient(create_app(demo=True, record_requests=file, record_fraction=0.25)) as client:
        for _ in range(200):
            shout(client, "a")
    eventually(lambda: file.read_text().count("\n") > 10)
    assert len(read_requests(file)) < 100


def test_a_mounted_app_adds_to_a_file_and_passes_over_a_request_too_large_for_it(file):
    file.write_text('{"path": "/v2"}')
    file.chmod(0o644)
    app = create_app(demo=True, record_requests=file, record_max_size=1000)
    parent = FastAPI(lifespan=app.lifespan)
    parent.mount("/ml", app)
    with TestClient(parent) as client:
        for text in ("a" * 2000, "b" * 950, "c"):
            shout(client, text, "/ml")
        eventually(lambda: file.read_text().endswith("\n"))
    assert [(x.path, x.body and json.loads(x.body)) for x in read_requests(file)] == [
        ("/v2", None),
        (SHOUT, {"instances": ["c"]}),
    ]
    assert file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("absent/x", "cannot write"),
        ("pipe", "not a regular file"),
        ("models/x", "among the models"),
    ],
)
def test_a_path_that_will_not_do_is_refused_at_start(tmp_path, repository, name, words):
    os.mkfifo(tmp_path / "pipe")
    with (
        pytest.raises(ValueError, match=words),
        TestClient(create_app(repository, record_requests=tmp_path / name)),
    ):
        pass
