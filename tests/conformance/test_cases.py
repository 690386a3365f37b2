"""The protocol cases, sent to a real server. `run.py` reads them, and runs by itself too."""

import contextlib
import json
import socket
import threading
from pathlib import Path

import pytest
import uvicorn

from tensorgate import create_app
from tests.conformance import run
from tests.support import PATIENCE_S, Server, eventually

HERE = Path(__file__).parent
TRITON = ("triton", "--http-port=0", "--allow-metrics=false")


def each_case_of(*suites):
    lines = [
        x for suite in suites for x in (HERE / suite / "cases.jsonl").read_bytes().splitlines()
    ]
    cases = list(map(json.loads, lines))
    return pytest.mark.parametrize("case", cases, ids=[case["id"] for case in cases])


def write_models(folder, style, *suites):
    run.write_models(folder / "models", [HERE / x / "models.json" for x in suites], style)
    return folder / "models"


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    folder = tmp_path_factory.mktemp("native")
    with Server(folder, write_models(folder, "native", "v2", "tfserving")) as server:
        yield server


@pytest.fixture(scope="module")
def v2_as_triton_models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("v2")
    with Server(folder, write_models(folder, "triton", "v2")) as server:
        yield server


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    flags = ["--model-control-mode=explicit", "--load-model=*"]
    repository = f"--model-repository={write_models(folder, 'triton', 'triton')}"
    with Server(folder, repository, *flags, command=TRITON) as server:
        yield server


@contextlib.contextmanager
def on_stock_uvicorn(app):
    """As in a user's own app: none of our connection code, and no fast path. Yields the URL."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            eventually(lambda: server.started or not thread.is_alive(), "uvicorn to start")
            assert server.started
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(PATIENCE_S)


@pytest.fixture(scope="module")
def native_app(tmp_path_factory):
    repository = write_models(tmp_path_factory.mktemp("app"), "native", "v2", "tfserving")
    with on_stock_uvicorn(create_app(repository)) as url:
        yield url


@pytest.fixture(scope="module")
def triton_app(tmp_path_factory):
    repository = write_models(tmp_path_factory.mktemp("triton-app"), "triton", "triton")
    app = create_app(repository, model_control_mode="explicit", load_model=["*"])
    with on_stock_uvicorn(app) as url:
        yield url


@each_case_of("v2", "tfserving")
def test_native_models_through_create_app(native_app, case):
    assert run.faults(native_app, case, peer=False) == []


@each_case_of("triton")
def test_tritons_extensions_through_create_app(triton_app, case):
    assert run.faults(triton_app, case, peer=False) == []


@each_case_of("v2", "tfserving")
def test_native_models(native, case):
    assert run.faults(native.url, case, peer=False) == []


@each_case_of("v2")
def test_v2_on_triton_models(v2_as_triton_models, case):
    assert run.faults(v2_as_triton_models.url, case, peer=False) == []


@each_case_of("triton")
def test_tritons_extensions(triton, case):
    assert run.faults(triton.url, case, peer=False) == []
