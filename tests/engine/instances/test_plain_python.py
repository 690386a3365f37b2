"""A model's code runs as it does in plain Python, and fails alike under every execution."""

import signal

import pytest

from tests.gates import Gate, outputs
from tests.support import Server, eventually, write_model

EXECUTIONS = ["thread", "inline", "process"]
MODEL = """
import argparse
import asyncio
import enum
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import helper
from tensorgate.errors import ModelFailure, Reason


class Name(enum.StrEnum):
    CALLEE = "callee"
    X = "x"


class Own(InvalidInput):
    def __init__(self):
        super().__init__("my own refusal")
        self.held = lambda: None


def square(x):
    return helper.Number(x * x)


def terminated(method):
    child = multiprocessing.get_context(method).Process(target=time.sleep, args=[100])
    child.start()
    child.terminate()
    child.join(30)
    return child.exitcode


def pooled(method):
    context = multiprocessing.get_context(method)
    with context.Pool(1) as pool, ProcessPoolExecutor(1, context) as executor:
        return [pool.apply(square, [3]).value, executor.submit(helper.double, 4).result()]


def tcp_sockets():
    tcp = {f"socket:[{x.split()[9]}]" for x in Path("/proc/net/tcp").read_text().splitlines()}
    return sum(os.readlink(x) in tcp for x in Path("/proc/self/fd").iterdir() if x.exists())


def in_a_fork(work):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(work)


def fail(error):
    raise error


async def leave():
    sys.exit(3)


class Runs(Model):
    inputs = [TensorSpec("code", "BYTES", [])]
    outputs = [TensorSpec("y", "BYTES", [])]

    async def load(self):
        self.task = asyncio.create_task(self.watch())

    async def watch(self):
        while True:
            await asyncio.sleep(0.01)
            if (self.path / "ping.log").exists():
                (self.path / "pong.log").touch()

    async def predict(self, inputs, context):
        result = eval(inputs["code"].item())
        if asyncio.iscoroutine(result) or asyncio.isfuture(result):
            result = await result
        return {"y": str(result)}
"""
HELPER = """
class Number:
    def __init__(self, value):
        self.value = value

def double(x):
    return 2 * x
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    models = tmp_path_factory.mktemp("plain") / "models"
    for name in EXECUTIONS:
        folder = write_model(models, name, MODEL, config=f"execution = {name!r}")
        (folder / "helper.py").write_text(HELPER)
    Gate(models, "callee").write()
    with Server(models.parent, models) as server:
        yield server, models


@pytest.fixture(params=EXECUTIONS)
def model(request):
    return request.param


def run(server, model, code):
    return outputs(server.predict(model, inputs=code))["y"]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_works(server, model, method):
    assert run(server, model, f"terminated({method!r})") == str(-signal.SIGTERM.value)
    assert run(server, model, f"pooled({method!r})") == "[9, 8]"
    assert "shutting down" not in server.log


def test_a_fork_holds_none_of_the_server_s_sockets(server):
    assert int(run(server, "thread", "tcp_sockets()")) >= 2
    assert run(server, "thread", "in_a_fork(tcp_sockets)") == "0"


def test_the_command_line_is_not_the_server_s(server, model):
    assert run(server, model, "argparse.ArgumentParser().parse_args()") == "Namespace()"


def test_background_tasks_run_between_calls(site, model):
    folder = site[1] / model / "1"
    (folder / "ping.log").touch()
    eventually((folder / "pong.log").exists)


@pytest.mark.parametrize(
    ("code", "status", "text"),
    [
        ("context.infer(None, {})", 500, "the model's name must be a str, got NoneType"),
        ("context.infer(lambda: 1, {})", 500, "the model's name must be a str, got function"),
        ("context.infer('callee', {1: [1]})", 500, "an input's name must be a str, got int"),
        ("context.infer(Name.CALLEE, {Name.X: [7]})", 200, "array([7])"),
        ("fail(Own())", 400, "my own refusal"),
        ("sys.exit(3)", 500, "raised SystemExit: 3"),
        ("asyncio.gather(leave())", 500, "raised SystemExit: 3"),
    ],
)
def test_a_model_s_mistake_gets_one_status(server, model, code, status, text):
    reply = server.predict(model, inputs=code)
    assert (reply.status_code, text in reply.text) == (status, True), reply.text
    assert run(server, model, "1 + 1") == "2"


def test_a_process_that_has_lost_its_device_is_replaced(server):
    before = run(server, "process", "os.getpid()")
    code = "fail(ModelFailure('gone', reason=Reason.DEVICE_LOST))"
    assert server.predict("process", inputs=code).status_code == 500
    assert run(server, "process", "os.getpid()") != before


def test_a_thread_that_has_lost_its_device_fails_liveness(serve, repository):
    (write_model(repository, "m", MODEL) / "helper.py").write_text(HELPER)
    server = serve(repository)
    code = "fail(RuntimeError('CUDA error: device-side assert triggered'))"
    assert server.predict("m", inputs=code).status_code == 500
    eventually(lambda: server.http.get("/v2/health/live").status_code != 200)


def test_a_child_starts_where_the_server_did_after_a_model_changes_the_folder(server):
    first = run(server, "thread", "os.getcwd()")
    run(server, "thread", "os.chdir('/')")
    assert server.predict("process", inputs="os._exit(1)").status_code == 500
    assert run(server, "process", "os.getcwd()") == first
