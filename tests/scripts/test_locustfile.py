import re
import subprocess
import sys

import pytest

from tests.support import PATIENCE_S, ROOT, Server, write_model

pytestmark = pytest.mark.heavy

EVERY_KIND = """
    class EveryKind(Model):
        inputs = outputs = [
            TensorSpec("flag", "BOOL", [-1]),
            TensorSpec("ids", "INT64", [-1, -1]),
            TensorSpec("half", "FP16", [-1, 3]),
            TensorSpec("text", "BYTES", [-1, 2]),
        ]

        def predict(self, inputs):
            return inputs
"""
DRIFTING = """
    class Drifting(Model):
        inputs = outputs = [TensorSpec("x", "FP32", [-1, 4])]
        calls = 0

        def predict(self, inputs):
            self.calls += 1
            return {"x": inputs["x"] + self.calls}
"""
# By count, as a busy machine may send nothing in a short run.
STOP_AFTER_40 = """
import gevent
from locust import events

@events.init.add_listener
def watch(environment, **_):
    @events.request.add_listener
    def count(**_):
        if environment.stats.total.num_requests == 40:
            gevent.spawn(environment.runner.quit)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("locust")
    write_model(folder / "models", "every_kind", EVERY_KIND)
    write_model(folder / "models", "drifting", DRIFTING)
    with Server(folder, folder / "models", "--grpc-port=0") as server:
        yield server


@pytest.fixture
def locust(server, tmp_path):
    """Run headless, and return the exit status, the count of requests and the failures."""

    def run(*options):
        (tmp_path / "stop.py").write_text(STOP_AFTER_40)
        command = [sys.executable, "-m", "locust", "-f", f"{ROOT}/scripts/locustfile.py,stop.py"]
        command += ["--headless", "--users=4", "--spawn-rate=4", "--only-summary"]
        host = f"http://{server.grpc_address}" if "v2-grpc" in options else server.url
        done = subprocess.run(
            [*command, "--host", host, *options],
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )
        assert "Traceback" not in done.stderr, done.stderr
        requests = int(re.search(r"Aggregated +(\d+)", done.stderr)[1])
        return done.returncode, requests, done.stderr.partition("Error report")[2]

    return run


@pytest.mark.parametrize("form", ["v2-json", "v2-binary", "v2-grpc", "tf-rows", "tf-columns"])
def test_a_sound_model_has_no_failures(locust, form):
    status, requests, failures = locust("--model=every_kind", "--form", form, "--batch-size=3")
    assert (status, failures) == (0, "")
    assert requests >= 40


@pytest.mark.parametrize("form", ["v2-json", "v2-grpc"])
def test_a_200_with_other_values_is_a_failure(locust, form):
    status, _, failures = locust("--model=drifting", "--form", form)
    assert status == 1
    assert "output 'x' differs from the first reply" in failures


def test_values_may_be_declared_to_vary(locust):
    status, requests, failures = locust("--model=drifting", "--form=tf-rows", "--values-vary")
    assert (status, failures) == (0, "")
    assert requests >= 40


@pytest.mark.parametrize(("form", "code"), [("v2-json", "404"), ("v2-grpc", "NOT_FOUND")])
def test_an_unknown_model_ends_the_run_with_the_reason(locust, form, code):
    status, _, failures = locust("--model=absent", "--form", form)
    assert status == 1
    assert f"status {code}" in failures
