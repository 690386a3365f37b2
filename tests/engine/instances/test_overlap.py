"""`max_concurrency`: several calls under way in one async instance."""

import contextlib
import json

import pytest

from tests.gates import Gate, Pending, is_running, metric, outputs, predict_later, wait_for_queue
from tests.support import Server, eventually, write_model

MODES = ["thread", "inline", "process"]
WAIT, IGNORE_CANCEL, RAISE, CRASH, CANCEL_ALL, SPIN = -1, -2, -3, -4, -5, -6

SOURCE = """
import asyncio
import contextlib
import json

GATE = Path({gate!r})


def note(event, values):
    with (GATE / "journal").open("a") as journal:
        journal.write(json.dumps(dict(event=event, pid=os.getpid(), values=values)) + "\\n")


async def obey(values):
    while -1 in values and (GATE / "hold").exists():
        await asyncio.sleep(0.005)
    while -2 in values and (GATE / "hold").exists():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(0.005)
    if -3 in values:
        raise RuntimeError("told to raise")
    if -4 in values:
        os._exit(1)
    if -5 in values:
        for task in asyncio.all_tasks() - {{asyncio.current_task()}}:
            task.cancel()


class Overlapping(Model):
    inputs, outputs = [TensorSpec("x", "INT64", [-1])], [TensorSpec("y", "INT64", [-1])]

    async def predict(self, inputs):
        values = inputs["x"].tolist()
        note("call", values)
        try:
            {body}
        finally:
            await asyncio.sleep(0.01)
            note("end", values)

    def unload(self):
        note("unload", [])
"""
RETURNS = "await obey(values); return dict(y=inputs['x'] * {factor})"
YIELDS = """yield dict(y=[0])
            while -6 in values:
                yield dict(y=[0])
            await obey(values)
            yield dict(y=inputs['x'] * {factor})"""


def write(gate, mode, body, config="", version=1):
    source = SOURCE.format(gate=str(gate.folder), body=body.format(factor=version))
    config = f'execution = "{mode}"\nmax_concurrency = 3\n{config}'
    write_model(gate.repository, gate.name, source, version, config)
    return gate


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, gates = tmp_path_factory.mktemp("overlap"), {}
    kinds = {
        "plain": (RETURNS, ""),
        "stream": (YIELDS, ""),
        "batch": (RETURNS, "max_batch_size = 4\nbatch_delay_ms = 20000"),
        "hasty": (RETURNS, "timeout_s = 0.3"),
        "rolling": (YIELDS, ""),
    }
    for mode in MODES:
        for kind, (body, config) in kinds.items():
            gates[kind, mode] = write(Gate(folder / "models", f"{kind}-{mode}"), mode, body, config)
    env = {"TENSORGATE_STUCK_TIMEOUT_S": "0.2", "TENSORGATE_POLL_INTERVAL_S": "0.2"}
    with Server(folder, folder / "models", env=env) as server:
        yield server, gates


@pytest.fixture
def gate(site):
    def find(kind, mode):
        site[1][kind, mode].forget()
        return site[1][kind, mode]

    return find


def seen(gate, event, count):
    eventually(lambda: len(gate.events(event)) == count, f"{count} of {event}")
    return [entry["values"] for entry in gate.events(event)]


def stream_later(server, gate, x):
    return Pending(server, f"/v2/models/{gate.name}/generate_stream", {"x": x})


def streamed(pending):
    events = [json.loads(x.removeprefix("data: ")) for x in pending.reply().text.split("\n\n")[:-1]]
    return [event.get("y", "error") for event in events]


@pytest.mark.parametrize("mode", MODES)
def test_calls_overlap_up_to_the_limit(server, gate, mode):
    model = gate("stream", mode)
    with model.marker("hold"):
        streams = [stream_later(server, model, [WAIT, number]) for number in range(4)]
        seen(model, "call", 3)
        wait_for_queue(server, model.name, 1)
        assert len(model.calls()) == 3
    assert list(map(streamed, streams)) == [[0, [WAIT, number]] for number in range(4)]


@pytest.mark.parametrize("mode", MODES)
def test_calls_end_and_fail_apart(server, gate, mode):
    model = gate("plain", mode)
    with model.held(server) as (held,):
        assert predict_later(server, model.name, [RAISE]).reply().status_code == 500
        assert outputs(predict_later(server, model.name, [7]).reply()) == {"y": [7]}
    assert outputs(held.reply()) == {"y": [WAIT]}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("order", [WAIT, SPIN])
def test_a_stream_stops_and_cleans_up_when_its_caller_leaves(server, gate, mode, order):
    model = gate("stream", mode)
    with model.marker("hold"):
        leaving, staying = (stream_later(server, model, x) for x in ([order, 1], [WAIT, 2]))
        seen(model, "call", 2)
        leaving.hang_up()
        assert seen(model, "end", 1) == [[order, 1]]
    assert streamed(staying) == [0, [WAIT, 2]]


@pytest.mark.parametrize("mode", MODES)
def test_a_batch_runs_until_its_last_caller_leaves(server, gate, mode):
    model = gate("batch", mode)
    with model.marker("hold"):
        first, second = (predict_later(server, model.name, [WAIT, x]) for x in (1, 2))
        seen(model, "call", 1)
        first.hang_up()
        eventually(lambda: metric(server, "requests_total", model=model.name, status=499))
    assert outputs(second.reply()) == {"y": [WAIT, 2]}
    with model.marker("hold"):
        both = [predict_later(server, model.name, [WAIT, x]) for x in (1, 2)]
        seen(model, "call", 2)
        for pending in both:
            pending.hang_up()
        seen(model, "end", 2)
        assert predict_later(server, model.name, [1, 2, 3, 4]).reply().status_code == 200
        assert len(model.calls()) == 3  # The cancelled batch was not run again in halves.


@pytest.mark.parametrize("mode", MODES)
def test_a_call_is_cancelled_at_its_timeout(server, gate, mode):
    model = gate("hasty", mode)
    with model.held(server) as (held,):
        assert held.reply().status_code == 504
        assert seen(model, "end", 1) == [[WAIT]]


@pytest.mark.parametrize("mode", ["thread", "inline"])
def test_a_call_that_ignores_its_cancellation_is_stuck(server, gate, mode):
    model = gate("hasty", mode)
    with model.marker("hold"):
        assert predict_later(server, model.name, [IGNORE_CANCEL]).reply().status_code == 504
        eventually(lambda: predict_later(server, model.name, [1]).reply().status_code == 503)
    eventually(lambda: predict_later(server, model.name, [1]).reply().status_code == 200)


def test_a_stuck_process_is_replaced(server, gate):
    model = gate("hasty", "process")
    with model.marker("hold"):
        assert predict_later(server, model.name, [IGNORE_CANCEL]).reply().status_code == 504
        pid = model.last_pid()
        eventually(lambda: not is_running(pid))
        eventually(lambda: predict_later(server, model.name, [1]).reply().status_code == 200)


def test_a_crash_fails_the_calls_under_way(server, gate):
    model = gate("stream", "process")
    with model.marker("hold"):
        held = stream_later(server, model, [WAIT])
        seen(model, "call", 1)
        assert streamed(stream_later(server, model, [CRASH])) == streamed(held) == [0, "error"]
    assert streamed(stream_later(server, model, [5])) == [0, 5]


@pytest.mark.parametrize("mode", ["thread", "process"])
def test_a_model_may_cancel_all_of_its_tasks(server, gate, mode):
    model = gate("plain", mode)
    with model.held(server) as (held,):
        assert predict_later(server, model.name, [CANCEL_ALL]).reply().status_code == 200
        assert held.reply().status_code == 503
    assert outputs(predict_later(server, model.name, [7]).reply()) == {"y": [7]}


@pytest.mark.parametrize("mode", MODES)
def test_a_rollout_waits_for_every_stream(server, gate, mode):
    model = gate("rolling", mode)
    with model.marker("hold"):
        streams = [stream_later(server, model, [WAIT]) for _ in range(2)]
        seen(model, "call", 2)
        write(model, mode, YIELDS, version=2)
        eventually(lambda: streamed(stream_later(server, model, [5])) == [0, 10])
        assert not model.events("unload")
    assert list(map(streamed, streams)) == [[0, WAIT]] * 2
    seen(model, "unload", 1)


def test_a_shutdown_waits_for_every_call(serve, repository):
    gates = [write(Gate(repository, mode), mode, RETURNS) for mode in MODES]
    server = serve(repository)
    with contextlib.ExitStack() as holds:
        calls = [x for gate in gates for x in holds.enter_context(gate.held(server, 2))]
        server.process.terminate()
        server.wait_for_log("shutting down")
    assert [outputs(x.reply()) for x in calls] == [{"y": [WAIT]}] * 6
    assert server.process.wait(40) == 0
    assert [len(gate.events("unload")) for gate in gates] == [1, 1, 1]


def test_a_model_that_is_not_async_is_refused(serve, repository):
    Gate(repository).write(config="max_concurrency = 2")
    serve(repository, ready=False).wait_for_log("max_concurrency is only for .* async def predict")
