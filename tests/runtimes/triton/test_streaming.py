"""Decoupled models and native generators, through generate and generate_stream."""

import itertools
import os
import signal

import pytest

from tests.gates import infer_later, served
from tests.runtimes.triton.composed import (
    DECOUPLED,
    DOUBLE,
    events,
    generate,
    noted,
    streamed,
    write_python,
    y_from,
)
from tests.support import Server, eventually, write_model

ENDLESS = 10**12

# Each model counts up to x. It waits for the file `hold` after the first number, takes `pause`
# seconds over each, and writes how far it came to `note`.
_TRITON = """
def count(request):
    sender, given, number = request.get_response_sender(), options(request), -1
    for number in range(x_of(request)[0]):
        if request.is_cancelled():
            break
        time.sleep(given.get("pause", 0))
        if number == given.get("refuse"):
            sender.send(pb.InferenceResponse(error=pb.TritonError("not this one")))
        elif number == given.get("raise"):
            raise RuntimeError("told to raise")
        else:
            sender.send(answer(os.getpid() if "pid" in given else number))
        if "hold" in given:
            wait_for(given["hold"])
    sender.send(flags=FINAL)
    if "note" in given:
        Path(given["note"]).write_text(str(number))


class TritonPythonModel:
    {}
"""
DECOUPLED_MODELS = {
    "inside": "def execute(self, requests): count(*requests)",
    "later": "def execute(self, requests): threading.Thread(target=count, args=requests).start()",
    "awaiting": "async def execute(self, requests): await asyncio.to_thread(count, *requests)",
}
_NATIVE = """
import asyncio

class Count(Model):
    inputs = [TensorSpec("x", "INT64", [-1])]
    outputs = [TensorSpec("y", "INT64", [-1])]

    {prefix}def predict(self, inputs, context):
        given, number = context.parameters, -1
        try:
            for number in range(inputs["x"][0]):
                {sleep}(given.get("pause", 0))
                if number == given.get("raise"):
                    raise RuntimeError("told to raise")
                y = os.getpid() if "pid" in given else number * {factor}
                yield dict(y=np.full(given.get("width", 1), y))
                while "hold" in given and not Path(given["hold"]).exists():
                    {sleep}(0.005)
        finally:
            if "note" in given:
                Path(given["note"]).write_text(str(number))
"""
NATIVE_MODELS = ["thread", "process", "async_thread", "async_process", "async_inline"]
STREAMERS = [*DECOUPLED_MODELS, *NATIVE_MODELS]
SENDS_ONCE = """
class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        sender = request.get_response_sender()

        def send():
            for y in x_of(request)[:-1]:
                sender.send(answer(y))
            sender.send(answer(x_of(request)[-1]), FINAL)

        threading.Thread(target=send).start()
"""


def write_native(repository, name, version=1, config=""):
    is_async = name.startswith("async_")
    source = _NATIVE.format(
        prefix="async " * is_async,
        sleep="await asyncio.sleep" if is_async else "time.sleep",
        factor=version,
    )
    execution = name.rpartition("_")[2]
    write_model(repository, name, source, version, f'execution = "{execution}"\n{config}')


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("streaming") / "models"


@pytest.fixture(scope="module")
def server(models):
    for name, execute in DECOUPLED_MODELS.items():
        write_python(models, name, _TRITON.format(execute), DECOUPLED)
    for name in [*NATIVE_MODELS, "inline", "rolled_thread", "rolled_process"]:
        write_native(models, name)
    write_native(models, "hasty_process", config="timeout_s = 1")
    write_python(models, "once", SENDS_ONCE)
    write_python(models, "double", DOUBLE, toml='execution = "thread"')
    with Server(models.parent, models, "--model-control-mode=explicit", "--load-model=*") as server:
        yield server


@pytest.mark.parametrize("model", STREAMERS)
def test_responses_come_in_order(server, model):
    assert streamed(server, model, 50) == [*range(50)]
    assert streamed(server, model, 0) == []


@pytest.mark.parametrize("model", STREAMERS)
def test_a_response_arrives_before_the_next_is_made(server, model, tmp_path):
    with events(server, model, 3, hold=tmp_path / "go") as stream:
        assert next(stream) == 0
        (tmp_path / "go").touch()
        assert list(stream) == [1, 2]


@pytest.mark.parametrize("model", ["later", "awaiting"])
def test_one_instance_serves_several_streams(server, model, tmp_path):
    with events(server, model, 2, hold=tmp_path / "go") as stream:
        assert next(stream) == 0
        assert streamed(server, model, 2) == [0, 1]
        (tmp_path / "go").touch()
        assert list(stream) == [1]


@pytest.mark.parametrize("model", ["inside", "thread"])
def test_generate_needs_exactly_one_response(server, model):
    assert y_from(server, model, 1) == 0
    for count, text in ((0, "sent none"), (ENDLESS, "sent more")):
        reply = generate(server, model, count)
        assert reply.status_code == 400
        assert text in reply.text
    assert generate(server, model, 1, **{"raise": 0}).status_code == 500


@pytest.mark.parametrize("model", ["inside", "thread"])
def test_infer_and_predict_are_not_supported(server, model):
    assert infer_later(server, model, [1]).reply().status_code == 501
    assert "generate_stream" in server.predict(model, instances=[1]).json()["error"]


def test_an_ordinary_model_is_a_stream_of_one(server):
    assert streamed(server, "double", [1, 2]) == [[2, 4]]


def test_a_bad_request_is_refused_before_the_stream_begins(server):
    reply = server.http.post("/v2/models/inside/generate_stream", json={"x": "three"})
    assert reply.status_code == 400
    assert "'x'" in reply.json()["error"]


@pytest.mark.parametrize("model", [name for name in STREAMERS if name != "later"])
def test_an_exception_is_the_last_event(server, model):
    *numbers, error = streamed(server, model, 5, **{"raise": 2})
    assert numbers == [0, 1]
    assert "told to raise" in error


def test_a_stream_goes_on_after_an_error_response(server):
    assert streamed(server, "later", 3, refuse=1) == [0, "not this one", 2]


@pytest.mark.parametrize("model", STREAMERS)
def test_a_caller_who_leaves_cancels_the_stream(server, model, tmp_path):
    with events(server, model, ENDLESS, note=tmp_path / "note") as stream:
        assert next(stream) == 0
    assert int(noted(tmp_path / "note")) < ENDLESS - 1
    assert streamed(server, model, 1) == [0]


@pytest.mark.parametrize("model", ["thread", "process", "async_inline"])
def test_a_caller_who_does_not_read_holds_the_model_back(server, model, tmp_path):
    """A response is a megabyte. Unchecked, the model would keep pace with its twin."""
    with events(server, model, ENDLESS, width=500_000, note=tmp_path / "note"):
        assert len(streamed(server, "async_thread", 1000)) == 1000
    assert int(noted(tmp_path / "note")) < 50


@pytest.mark.parametrize("model", [*DECOUPLED_MODELS, "process"])
def test_a_killed_process_ends_its_stream(server, model, tmp_path):
    with events(server, model, 2, pid=True, hold=tmp_path / "never") as stream:
        os.kill(next(stream), signal.SIGKILL)
        (error,) = stream
    assert f"the process of model '{model}'" in error
    assert streamed(server, model, 2) == [0, 1]


@pytest.mark.parametrize("model", ["rolled_thread", "rolled_process"])
def test_a_rollout_lets_a_stream_finish(server, models, model, tmp_path):
    with events(server, model, 3, hold=tmp_path / "go") as stream:
        assert next(stream) == 0
        write_native(models, model, version=2)
        assert server.http.post(f"/v2/repository/models/{model}/load").status_code == 200
        assert streamed(server, model, 3) == [0, 2, 4]
        (tmp_path / "go").touch()
        assert list(stream) == [1, 2]
    eventually(lambda: f"unloaded '{model}' version 1" in server.log)
    assert served(server, model) == [2]


def test_the_timeout_is_for_each_response(server, tmp_path):
    with events(server, "hasty_process", ENDLESS, pause=0.05) as stream:
        assert list(itertools.islice(stream, 30)) == [*range(30)]
    first, error = streamed(server, "hasty_process", 2, hold=tmp_path / "never")
    assert first == 0
    assert "did not answer" in error


def test_an_inline_generator_must_be_async(server):
    (error,) = streamed(server, "inline", 1)
    assert "make predict async" in error


def test_an_ordinary_model_may_use_the_sender_once(server):
    assert y_from(server, "once", 7) == 7
    assert "sent 2 responses" in generate(server, "once", [7, 8]).json()["error"]
