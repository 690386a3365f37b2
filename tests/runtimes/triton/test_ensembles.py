"""Ensembles: how steps are run, and how they are loaded."""

import pytest

from tests.gates import (
    HOLD,
    RAISE,
    REFUSE,
    Gate,
    infer_later,
    outputs,
    served,
    statuses,
    wait_for_queue,
)
from tests.runtimes.triton.composed import (
    DOUBLE,
    NATIVE_COUNT,
    NATIVE_DOUBLE,
    events,
    generate,
    streamed,
    write_ensemble,
    write_onnx_double,
    write_python,
    y_from,
)
from tests.support import Server, eventually, write_model


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("ensembles") / "models", "gated")


def write_broken(models):
    write_ensemble(models, "lacking", ("absent", "x", "y"))
    write_ensemble(models, "selfish", ("selfish", "x", "y"))
    write_ensemble(models, "ping", ("pong", "x", "y"))
    write_ensemble(models, "pong", ("ping", "x", "y"))
    write_ensemble(models, "knot", ("native", "a", "y"), ("native", "y", "a"))
    write_ensemble(models, "idle", ("native", "x", "a"))


@pytest.fixture(scope="module")
def server(gate):
    models = gate.repository
    gate.write(config="instances = 2")
    write_python(models, "triton", DOUBLE)
    write_model(models, "native", NATIVE_DOUBLE)
    write_model(models, "count", NATIVE_COUNT)
    write_onnx_double(models, "onnx")
    write_ensemble(models, "chain", ("triton", "b", "y"), ("onnx", "a", "b"), ("native", "x", "a"))
    write_ensemble(models, "a_nest", ("chain", "x", "a"), ("chain", "a", "y"))
    write_ensemble(models, "fork", ("gated", "x", "y"), ("gated", "x", "z"), outputs="yz")
    write_ensemble(models, "one", ("gated", "x", "y"))
    write_ensemble(models, "flow", ("native", "x", "a"), ("count", "a", "b"), ("onnx", "b", "y"))
    write_ensemble(models, "outer_flow", ("flow", "x", "a"), ("native", "a", "y"))
    write_ensemble(models, "bare_flow", ("count", "x", "y"))
    (models / "triton/labels.txt").write_text("cat\ndog\n")
    config = models / "triton/config.pbtxt"
    config.write_text(config.read_text().replace('"y"', '"y" label_filename: "labels.txt"'))
    write_broken(models)
    with Server(models.parent, models, "--model-control-mode=explicit", "--load-model=*") as server:
        yield server


def control(server, verb, model, **parameters):
    path = f"/v2/repository/models/{model}/{verb}"
    return server.http.post(path, json={"parameters": parameters})


def test_steps_of_any_runtime_run_in_the_order_of_their_tensors(server):
    assert y_from(server, "chain", [1, 2]) == [8, 16]
    assert server.predict("chain", instances=[1, 2]).json() == {"predictions": [8, 16]}


@pytest.mark.parametrize("model", ["chain", "a_nest"])
def test_an_output_has_the_labels_of_its_step(server, model):
    best = [{"name": "y", "parameters": {"classification": 2}}]
    first, second = outputs(infer_later(server, model, [1, 2], outputs=best).reply())["y"]
    assert (first.split(":")[1:], second.split(":")[1:]) == (["1", "dog"], ["0", "cat"])


def test_a_step_may_be_an_ensemble(server):
    assert y_from(server, "a_nest", 1) == 64


def test_independent_steps_run_side_by_side(server, gate):
    gate.forget()
    with gate.marker("hold"):
        pending = infer_later(server, "fork", [HOLD])
        eventually(lambda: len(gate.calls()) == 2, "both steps to begin")
    assert outputs(pending.reply()) == {"y": [HOLD], "z": [HOLD]}


def test_requests_overlap(server, gate):
    gate.forget()
    with gate.marker("hold"):
        pending = infer_later(server, "one", [HOLD])
        eventually(gate.calls, "the step to begin")
        assert y_from(server, "one", 5) == 5
    assert outputs(pending.reply()) == {"y": [HOLD]}


def test_a_step_whose_output_is_not_wanted_does_not_run(server, gate):
    gate.forget()
    assert outputs(infer_later(server, "fork", [7], outputs=[{"name": "z"}]).reply()) == {"z": [7]}
    assert gate.calls() == [[7]]


def test_a_caller_who_leaves_withdraws_the_steps(server, gate):
    with gate.held(server, 2) as held:
        pending = infer_later(server, "fork", [9])
        wait_for_queue(server, "gated", 2)
        pending.hang_up()
        wait_for_queue(server, "gated", 0)
    assert [request.reply().status_code for request in held] == [200, 200]
    assert [9] not in gate.calls()


@pytest.mark.parametrize(("x", "status"), [(RAISE, 500), (REFUSE, 400)])
def test_a_step_that_fails_fails_the_request(server, x, status):
    reply = generate(server, "fork", x)
    assert reply.status_code == status
    assert "told to" in reply.text


def test_the_steps_after_a_stream_run_for_each_response(server):
    assert streamed(server, "flow", 2) == [0, 2, 4, 6]
    assert streamed(server, "outer_flow", 2) == [0, 4, 8, 12]
    assert infer_later(server, "flow", [2]).reply().status_code == 501


def test_a_failure_in_a_streaming_step_is_an_event(server):
    first, error = streamed(server, "bare_flow", 1)
    assert first == 0
    assert "one is too few" in error


def test_a_caller_who_leaves_frees_the_streaming_step(server):
    with events(server, "outer_flow", 10**12) as stream:
        assert next(stream) == 0
    assert streamed(server, "count", 2) == [0, 1]


@pytest.mark.parametrize(
    ("model", "text"),
    [
        ("lacking", "step 'absent'"),
        ("selfish", "circle: 'selfish' -> 'selfish'"),
        ("ping", "step 'pong'"),
        ("pong", "step 'ping'"),
        ("knot", "step 'native' can never run"),
        ("idle", "no step makes the output 'y'"),
    ],
)
def test_a_broken_ensemble_fails_its_load(server, model, text):
    state, reason = statuses(server, model)[1]
    assert state == "UNAVAILABLE"
    assert text in reason


def test_steps_load_and_unload_with_their_ensemble(server, gate):
    for name in ("own", "shared", "asked"):
        write_model(gate.repository, name, NATIVE_DOUBLE)
    write_ensemble(gate.repository, "inner", ("own", "x", "y"))
    write_ensemble(gate.repository, "sharer", ("shared", "x", "y"))
    steps = ("inner", "x", "a"), ("shared", "a", "b"), ("asked", "b", "y")
    write_ensemble(gate.repository, "top", *steps)
    for name in ("asked", "top", "sharer"):
        assert control(server, "load", name).status_code == 200
    assert y_from(server, "top", 1) == 8

    assert control(server, "unload", "top", unload_dependents=True).status_code == 200
    names = ("top", "inner", "own", "shared", "asked")
    assert [name for name in names if served(server, name)] == ["shared", "asked"]
    assert control(server, "unload", "sharer").status_code == 200
    assert served(server, "shared")


def test_loading_an_ensemble_again_retries_a_step_that_failed(server, gate):
    write_model(gate.repository, "mended", "raise RuntimeError('not yet')")
    write_ensemble(gate.repository, "patient", ("mended", "x", "y"))
    assert "not yet" in control(server, "load", "patient").text
    write_model(gate.repository, "mended", NATIVE_DOUBLE)
    assert control(server, "load", "patient").status_code == 200
    assert y_from(server, "patient", 1) == 2


def test_several_workers_load_an_ensemble_when_its_step_appears(serve, repository):
    write_model(repository, "native", NATIVE_DOUBLE)
    write_model(repository, "count", NATIVE_COUNT)
    write_ensemble(repository, "flow", ("count", "x", "a"), ("native", "a", "y"))
    write_ensemble(repository, "pinned", ("native", "x", "y"), version=2)
    write_broken(repository)
    server = serve(repository, "--workers=2", "--model-control-mode=poll", "--poll-interval-s=0.05")
    assert [streamed(server, "flow", 3) for _ in range(4)] == [[0, 2, 4]] * 4
    assert "circle" in statuses(server, "ping")[1][1] + statuses(server, "pong")[1][1]
    assert not served(server, "lacking") + served(server, "pinned")

    write_model(repository, "absent", NATIVE_DOUBLE)
    write_model(repository, "native", NATIVE_DOUBLE, version=2)
    for name in ("lacking", "pinned"):
        eventually(lambda name=name: generate(server, name, 1).json().get("y") == 2, name)
