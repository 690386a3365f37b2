"""The protocol cases, sent to a real server. `run.py` reads them, and runs by itself too."""

import json
from pathlib import Path

import pytest

from tests.conformance import run
from tests.support import Server

HERE = Path(__file__).parent
SUITES = ("v2", "tfserving")
CASES = [
    json.loads(line)
    for suite in SUITES
    for line in (HERE / suite / "cases.jsonl").read_text("utf-8").split("\n")
    if line
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conformance")
    run.write_models(folder / "models", [HERE / x / "models.json" for x in SUITES], "native")
    with Server(folder, folder / "models") as server:
        yield server


@pytest.mark.parametrize("case", CASES, ids=[case["id"] for case in CASES])
def test_case(server, case):
    assert run.faults(server.url, case, peer=False) == []
