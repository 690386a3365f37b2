"""What becomes of requests that wait: they are merged, or refused when there are too many.

Each test holds the model in one call, lets requests gather, and reads the calls that follow.
"""

import pytest

from tests.gates import (
    HOLD,
    HOLD_AGAIN,
    RAISE,
    REFUSE,
    Gate,
    Pending,
    factor,
    infer_later,
    metric,
    outputs,
    predict_later,
    tensor,
    wait_for_queue,
)
from tests.support import Server, eventually, write_model

EXECUTIONS = ["thread", "process"]
CRAMPED = {f"cramped-{execution}": execution for execution in EXECUTIONS}
TOTAL = """
class Total(Model):
    inputs = [TensorSpec("x", "INT64", [-1])]
    outputs = [TensorSpec("y", "INT64", [-1]), TensorSpec("z", "INT64", [-1])]

    def predict(self, inputs):
        return {"y": [inputs["x"].sum()], "z": inputs["x"]}
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batching")
    models = folder / "models"
    gates = {name: Gate(models, name) for name in (*EXECUTIONS, "inline", *CRAMPED)}
    for name in EXECUTIONS:
        gates[name].write(2, f'max_batch_size = 4\nexecution = "{name}"')
    for name, execution in CRAMPED.items():
        gates[name].write(config=f'max_queue_size = 2\nexecution = "{execution}"')
    delayed = "max_batch_size = 3\nbatch_delay_ms = 60000\ntimeout_s = 600\n"
    gates["inline"].write(2, delayed + 'execution = "inline"')
    write_model(models, "total", TOTAL, config=delayed)
    with Server(folder, models) as server:
        yield server, gates


@pytest.fixture(params=EXECUTIONS)
def gate(site, request):
    return afresh(site[1][request.param])


@pytest.fixture(params=CRAMPED)
def cramped(site, request):
    """A model that does not batch, and whose queue holds two requests."""
    return afresh(site[1][request.param])


def afresh(gate):
    gate.forget()
    return gate


def gathered(server, gate, *senders):
    """Queue the requests in this order; return their replies and the model's calls."""
    for send, *arguments in senders:  # The gate declares no shapes, so each kind runs alone first.
        send(server, gate.name, *arguments).reply()
    gate.forget()
    with gate.held(server) as (held,):
        pending = []
        for send, *arguments in senders:
            pending.append(send(server, gate.name, *arguments))
            wait_for_queue(server, gate.name, len(pending))
    assert held.reply().status_code == 200
    return [request.reply() for request in pending], gate.calls()[1:]


def infer_with(**body):
    return lambda server, model, x: infer_later(server, model, x, **body)


def test_a_lone_request_runs_without_company(server, gate):
    assert outputs(predict_later(server, gate.name, [5]).reply())["y"] == [10]
    assert gate.calls() == [[5]]


def test_both_dialects_share_calls_up_to_the_limit(server, gate):
    replies, calls = gathered(
        server,
        gate,
        (predict_later, [1]),
        (infer_later, [2, 3]),
        (predict_later, [4]),
        (infer_later, [5]),
    )
    assert calls == [[1, 2, 3, 4], [5]]
    assert [outputs(reply)["y"] for reply in replies] == [[2], [4, 6], [8], [10]]


def test_only_like_requests_are_merged(server, gate):
    replies, calls = gathered(
        server,
        gate,
        (infer_later, [1]),
        (infer_later, [2, 3], [1, 2]),
        (infer_with(parameters={"add": 100}), [4]),
        (infer_with(outputs=[{"name": "y"}]), [5]),
        (predict_later, [[6, 7]]),
        (infer_with(parameters={"add": 100}), [8]),
        (infer_with(id="mine"), [9]),
    )
    assert calls == [[1, 9], [2, 3, 6, 7], [4, 8], [5]]
    expected = [[2], [4, 6], [108], [10], [[12, 14]], [116], [18]]
    assert [outputs(reply)["y"] for reply in replies] == expected
    assert list(outputs(replies[3])) == ["y"]
    assert replies[6].json()["id"] == "mine"


def test_only_the_culprits_fail_though_the_model_spoils_its_inputs(server, gate):
    replies, calls = gathered(server, gate, *((infer_later, [x]) for x in (1, RAISE, REFUSE, 4)))
    assert calls[0] == [1, RAISE, REFUSE, 4]
    assert [reply.status_code for reply in replies] == [200, 500, 400, 200]
    assert [outputs(replies[i])["y"] for i in (0, 3)] == [[2], [8]]


def test_a_caller_that_leaves_a_running_batch_harms_no_other(server, site):
    gate = site[1]["thread"]
    gate.forget()
    with gate.marker("hold"):
        blocker = predict_later(server, gate.name, [HOLD])
        eventually(gate.calls)
        leaver = infer_later(server, gate.name, [1])
        wait_for_queue(server, gate.name, 1)
        stayer = predict_later(server, gate.name, [HOLD_AGAIN])
        wait_for_queue(server, gate.name, 2)
        (gate.folder / "hold-again").touch()
    assert blocker.reply().status_code == 200
    eventually(lambda: [1, HOLD_AGAIN] in gate.calls())
    leaver.hang_up()
    eventually(lambda: metric(server, "requests_total", model=gate.name, status=499))
    (gate.folder / "hold-again").unlink()
    assert outputs(stayer.reply())["y"] == [2 * HOLD_AGAIN]


def test_what_cannot_be_merged_runs_alone(server, gate):
    def uneven(server, model, x):
        body = {"inputs": [tensor("x", x), tensor("extra", [0, 0])]}
        return Pending(server, f"/v2/models/{model}/infer", body)

    replies, calls = gathered(
        server,
        gate,
        (infer_later, [1, 2, 3, 4, 5]),
        (infer_later, [6], []),
        (infer_later, [7], []),
        (uneven, [8]),
        (uneven, [9]),
        (infer_later, []),
    )
    assert calls == [[1, 2, 3, 4, 5], [6], [7], [8], [9], []]
    expected = [[2, 4, 6, 8, 10], [12], [14], [16], [18], []]
    assert [outputs(reply)["y"] for reply in replies] == expected


def test_a_delay_gathers_requests_until_the_batch_is_full(server, site):
    for x in ([[1], [1], [1]], [[2, 3], [1]]):  # So that the server knows these layouts.
        for pending in [infer_later(server, "inline", rows) for rows in x]:
            pending.reply()
    site[1]["inline"].forget()
    first = predict_later(server, "inline", [1])
    wait_for_queue(server, "inline", 1)
    assert outputs(infer_later(server, "inline", [7], []).reply())["y"] == [14]
    second = infer_later(server, "inline", [2, 3])
    assert [outputs(x.reply())["y"] for x in (first, second)] == [[2], [4, 6]]
    assert site[1]["inline"].calls() == [[7], [1, 2, 3]]


def test_outputs_without_a_row_for_each_row_are_not_split(server):
    pending = [predict_later(server, "total", [1, 2]), infer_later(server, "total", [10])]
    assert [outputs(request.reply())["y"] for request in pending] == [[3], [10]]


def test_a_full_queue_refuses_with_retry_after_and_spares_other_models(server, cramped):
    with cramped.held(server) as held:
        queued = [predict_later(server, cramped.name, [value]) for value in (1, 2)]
        wait_for_queue(server, cramped.name, 2)
        for send in (predict_later, infer_later):
            refused = send(server, cramped.name, [3]).reply()
            assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
            assert "max_queue_size" in refused.text
        (other,) = set(CRAMPED) - {cramped.name}
        assert factor(server, other) == 1
    assert [outputs(request.reply())["y"] for request in held + queued] == [[HOLD], [1], [2]]


def test_expired_and_abandoned_requests_free_their_room_and_never_run(server, cramped):
    with cramped.held(server) as (held,):
        expired = infer_later(server, cramped.name, [1], parameters={"timeout": 50_000})
        assert expired.reply().status_code == 504
        abandoned = predict_later(server, cramped.name, [2])
        wait_for_queue(server, cramped.name, 1)
        abandoned.hang_up()
        wait_for_queue(server, cramped.name, 0)
    assert held.reply().status_code == 200
    assert factor(server, cramped.name) == 1
    assert cramped.calls() == [[HOLD], [1]]
    eventually(lambda: metric(server, "held_bytes") == 0)


def test_a_caller_s_short_timeout_does_not_kill_the_model(server, cramped):
    with cramped.marker("hold"):
        hasty = infer_later(server, cramped.name, [HOLD], parameters={"timeout": 300_000})
        assert hasty.reply().status_code == 504
    assert factor(server, cramped.name) == 1
    assert metric(server, "restarts_total", model=cramped.name) == 0


def test_a_long_queue_suggests_batching_once_unless_it_was_turned_off(repository, serve):
    gates = {name: Gate(repository, name) for name in ("unset", "off")}
    gates["unset"].write()
    gates["off"].write(config="max_batch_size = 0")
    server = serve(repository)
    for gate in gates.values():
        gathered(server, gate, *[(predict_later, [1])] * 11)
    (line,) = [line for line in server.log.splitlines() if "queuing" in line]
    assert "'unset'" in line
    assert "write max_batch_size = 32 in its model.toml" in line
