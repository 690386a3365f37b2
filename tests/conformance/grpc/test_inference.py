"""The cases of `inference.GRPCInferenceService`, sent to a real server through Triton's stubs."""

import contextlib
import json
from pathlib import Path

import pytest

from tests.conformance.grpc import run
from tests.conformance.test_cases import write_models
from tests.grpc.support import connect
from tests.support import Server


def each_case_of(suite):
    lines = Path(__file__).with_name(f"{suite}.jsonl").read_bytes().splitlines()
    cases = list(map(json.loads, lines))
    return pytest.mark.parametrize("case", cases, ids=[case["id"] for case in cases])


@contextlib.contextmanager
def channel_to(folder, *arguments):
    with Server(folder, *arguments, "--grpc-port=0") as server, connect(server.grpc_address) as it:
        yield it


@pytest.fixture(scope="module", params=["native", "triton"])
def v2(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("v2")
    with channel_to(folder, write_models(folder, request.param, "v2")) as channel:
        yield channel


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    folder = tmp_path_factory.mktemp("triton")
    flags = ["--model-control-mode=explicit", "--load-model=*", "--grpc-raw-replies"]
    with channel_to(folder, write_models(folder, "triton", "triton", "grpc"), *flags) as channel:
        yield channel


@each_case_of("v2")
def test_v2(v2, case):
    assert run.faults(v2, case, peer=False) == []


@each_case_of("triton")
def test_tritons_extensions(triton, case):
    assert run.faults(triton, case, peer=False) == []
