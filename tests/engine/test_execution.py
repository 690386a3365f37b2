"""One contract for `thread`, `inline` and `process`, with ordinary and async models."""

import pytest

from tests.gates import (
    EXIT,
    RAISE,
    REFUSE,
    Gate,
    factor,
    infer_later,
    metric,
    outputs,
    predict_later,
)
from tests.support import Server, write_model

EXECUTIONS = ["thread", "inline", "process"]
KINDS = [(execution, is_async) for execution in EXECUTIONS for is_async in (False, True)]
RELAY = """
class Relay(Model):
    inputs = [TensorSpec("x", "INT64", [-1])]
    outputs = [TensorSpec("y", "INT64", [-1]), TensorSpec("told", "BYTES", [-1])]

    {prefix}def predict(self, inputs, context):
        callee = context.parameters.get("callee", self.parameters["callee"])
        y = ({wait}context.infer(callee, inputs))["y"]
        told = [context.id, *context.outputs]
        return {{"y": y + 1, "told": np.array(told, dtype=object)}}
"""
SLEEPER = """
import asyncio

class Sleeper(Model):
    inputs = [TensorSpec("x", "INT64", [-1])]
    outputs = [TensorSpec("y", "INT64", [-1])]

    async def load(self):
        self.loop = asyncio.get_running_loop()

    async def predict(self, inputs):
        await asyncio.sleep(0)
        if inputs["x"][0] == -1:
            raise asyncio.CancelledError
        if inputs["x"][0] == -2:
            self.loop.stop()
            await asyncio.Event().wait()
        return {"y": [int(asyncio.get_running_loop() is self.loop)]}
"""


def name_of(execution, is_async):
    return execution + "-async" * is_async


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("execution")
    models, gates = folder / "models", {}
    Gate(models, "triple").write(3)
    for execution, is_async in KINDS:
        name, config = name_of(execution, is_async), f'execution = "{execution}"\n'
        gates[name] = Gate(models, name)
        gates[name].write(2, config + "instances = 2", is_async=is_async)
        relay = RELAY.format(prefix="async " * is_async, wait="await " * is_async)
        warmup = "" if name == "inline" else "[[warmup]]\nzeros = { x = [1] }\n"
        config += warmup + '[parameters]\ncallee = "triple"'
        write_model(models, f"relay-{name}", relay, config=config)
    for execution in EXECUTIONS:
        write_model(models, f"sleeper-{execution}", SLEEPER, config=f'execution = "{execution}"')
    for name, callee in (("ping", "pong"), ("pong", "ping")):
        config = f'[parameters]\ncallee = "{callee}"'
        write_model(models, name, RELAY.format(prefix="", wait=""), config=config)
    with Server(folder, models, "--model-control-mode=explicit", "--load-model=*") as server:
        yield server, gates


@pytest.fixture(params=[name_of(*kind) for kind in KINDS])
def gate(site, request):
    return site[1][request.param]


@pytest.fixture(params=[name_of(*kind) for kind in KINDS if kind != ("inline", False)])
def relay(request):
    return f"relay-{request.param}"


def test_answers_both_dialects_from_the_right_process(server, gate):
    large = list(range(5000))  # Large enough to travel as a raw buffer.
    assert outputs(infer_later(server, gate.name, large).reply())["y"] == list(range(0, 10000, 2))
    answer = outputs(predict_later(server, gate.name, [4]).reply())
    assert answer["y"] == [8]
    assert (answer["pid"] != [server.process.pid]) == gate.name.startswith("process")


@pytest.mark.parametrize(
    ("order", "status", "text"),
    [
        (REFUSE, 400, "told to refuse"),
        (RAISE, 500, "RuntimeError: told to raise"),
        (EXIT, 500, "SystemExit"),
    ],
)
def test_an_exception_costs_only_its_request(server, gate, order, status, text):
    reply = predict_later(server, gate.name, [order]).reply()
    assert reply.status_code == status
    assert text in reply.json()["error"]
    assert "Traceback" not in reply.text
    assert factor(server, gate.name) == 2


@pytest.mark.parametrize("name", ["thread", "thread-async", "process", "process-async"])
def test_instances_run_side_by_side_and_probes_do_not_wait(server, site, name):
    with site[1][name].held(server, count=2) as held:
        assert server.http.get("/v2/health/live").status_code == 200
        assert factor(server, "triple") == 3
    assert [outputs(request.reply())["y"] for request in held] == [[-2], [-2]]


@pytest.mark.parametrize("execution", EXECUTIONS)
def test_an_async_model_keeps_one_loop_and_may_be_cancelled_from_within(server, execution):
    assert predict_later(server, f"sleeper-{execution}", [-1]).reply().status_code == 500
    assert factor(server, f"sleeper-{execution}") == 1


def test_a_model_that_stops_its_own_loop_keeps_its_instance(server):
    assert predict_later(server, "sleeper-thread", [-2]).reply().status_code == 500
    assert factor(server, "sleeper-thread") == 1


def test_the_context_describes_the_request_and_calls_other_models(server, relay):
    assert outputs(infer_later(server, relay, [2], id="abc").reply()) == {
        "y": [7],
        "told": ["abc", "y", "told"],
    }
    chosen = {"parameters": {"callee": "relay-process"}, "outputs": [{"name": "y"}]}
    if relay != "relay-process":
        assert outputs(infer_later(server, relay, [2], **chosen).reply()) == {"y": [8]}


def test_a_bad_call_to_another_model_is_the_caller_s_failure(server, relay):
    for callee, text in (("absent", "absent"), (relay, "circle"), ("ping", "circle")):
        reply = infer_later(server, relay, [1], parameters={"callee": callee}).reply()
        assert reply.status_code == 500
        assert text in reply.text
    assert "told to raise" in infer_later(server, relay, [RAISE]).reply().text
    assert factor(server, relay) == 4


def test_an_ordinary_inline_model_may_not_block_the_loop_on_another(server):
    reply = predict_later(server, "relay-inline", [1]).reply()
    assert reply.status_code == 500
    assert "make predict async" in reply.text


def test_each_instance_loads_and_unloads_once(server, gate):
    route = f"/v2/repository/models/{gate.name}"
    gate.forget()
    assert server.http.post(f"{route}/unload").status_code == 200
    assert len(gate.events("unload")) == 2
    with gate.marker("fail-load"):
        assert "told not to load" in server.http.post(f"{route}/load").text
        # Inside the marker: the other instance may not have reached it yet.
        assert len(gate.events("unload")) == 2
    assert server.http.post(f"{route}/load").status_code == 200
    assert factor(server, gate.name) == 2


@pytest.mark.parametrize("execution", EXECUTIONS)
def test_a_model_that_only_others_call_has_its_metrics(tmp_path, execution):
    repository = tmp_path / "models"
    Gate(repository, "callee").write(config=f'execution = "{execution}"')
    relay = RELAY.format(prefix="", wait="")
    write_model(repository, "relay", relay, config='parameters = { callee = "callee" }')
    with Server(tmp_path, repository) as server:
        assert factor(server, "relay") == 2
        assert metric(server, "model_seconds_count", model="callee") == 1
