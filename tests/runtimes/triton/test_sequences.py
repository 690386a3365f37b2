"""Sequences: requests that share state in one instance of a model."""

import os
import signal

import pytest

from tests.gates import Pending, statuses, wait_for_queue
from tests.runtimes.triton.composed import (
    DECOUPLED,
    generate,
    noted,
    streamed,
    write_ensemble,
    write_python,
    y_from,
)
from tests.support import Server, eventually

START, END = {"sequence_start": True}, {"sequence_end": True}

DIGITS = """
class TritonPythonModel:
    '''Appends x to its sequence's digits, and answers with them and its process id.'''

    digits = {}

    def execute(self, requests):
        (request,) = requests
        given, key = options(request), request.correlation_id()
        if "hold" in given:
            Path(given["hold"] + ".began").write_text("yes")
            wait_for(given["hold"])
        if request.flags() & pb.TRITONSERVER_REQUEST_FLAG_SEQUENCE_START:
            self.digits[key] = 0
        self.digits[key] = self.digits[key] * 10 + x_of(request).item()
        return [answer([self.digits[key], os.getpid()])]
"""
CONTROLS = """
class TritonPythonModel:
    def execute(self, requests):
        names = "START", "END", "READY", "ID"
        seen = [x_of(request, name).item() for request in requests for name in names]
        return [answer(seen) for _ in requests]
"""
CONTROL_CONFIG = """
max_batch_size: 2
sequence_batching {
  max_sequence_idle_microseconds: 60000000
  control_input [
    { name: "START" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] } },
    { name: "END" control { kind: CONTROL_SEQUENCE_END fp32_false_true: [5, 6] } },
    { name: "READY" control { kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true] } },
    { name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } }
  ]
}
"""
LINGERS = """
class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        request.get_response_sender().send(answer(x_of(request)), FINAL)
        wait_for(options(request)["hold"])
"""
PATIENT = "sequence_batching { max_sequence_idle_microseconds: 100000000 }\n"
THREAD = 'execution = "thread"'


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("sequences") / "models"


@pytest.fixture(scope="module")
def server(models):
    write_python(models, "pair", DIGITS, PATIENT + "instance_group { count: 2 kind: KIND_CPU }")
    write_python(models, "single", DIGITS, PATIENT, THREAD)
    write_python(models, "rolled", DIGITS, PATIENT, THREAD)
    brief = "sequence_batching { max_sequence_idle_microseconds: 20000 }"
    write_python(models, "brief", DIGITS, brief, THREAD)
    write_python(models, "controls", CONTROLS, CONTROL_CONFIG, THREAD)
    write_python(models, "lingers", LINGERS, PATIENT + DECOUPLED, THREAD)
    write_ensemble(models, "wrapped", ("single", "x", "y"))
    with Server(models.parent, models, "--model-control-mode=explicit", "--load-model=*") as server:
        yield server


def later(server, model, x, **parameters):
    return Pending(server, f"/v2/models/{model}/generate", {"x": x, **parameters})


def refusal(server, model, x=1, **parameters):
    reply = generate(server, model, x, **parameters)
    assert reply.status_code == 400, reply.text
    return reply.json()["error"]


def in_the_backlog(server, model, x, **parameters):
    """The server reads requests in turn, so it has this one once it has answered a later one."""
    pending = later(server, model, x, **parameters)
    assert "has not started" in refusal(server, model, sequence_id="unknown")
    return pending


def test_a_sequence_stays_on_its_instance(server):
    pids = {key: y_from(server, "pair", 1, sequence_id=key, **START)[1] for key in (7, "7")}
    assert pids[7] != pids["7"]
    for x, flags, digits in ((2, {}, 12), (3, {}, 123), (4, END, 1234)):
        for key, pid in pids.items():
            assert y_from(server, "pair", x, sequence_id=key, **flags) == [digits, pid]


def test_requests_wait_their_turn_though_another_instance_is_free(server, tmp_path):
    pending = [later(server, "pair", 1, sequence_id=1, hold=str(tmp_path / "go"), **START)]
    noted(tmp_path / "go.began")
    for x, flags in ((2, {}), (3, END)):
        pending.append(later(server, "pair", x, sequence_id=1, **flags))
        wait_for_queue(server, "pair", x - 1)
    assert y_from(server, "pair", 9, sequence_id=2, **START, **END)[0] == 9
    (tmp_path / "go").touch()
    assert [request.reply().json()["y"][0] for request in pending] == [1, 12, 123]


def test_a_request_needs_an_open_sequence(server):
    assert "sequence_id" in refusal(server, "single")
    assert "sequence_start" in refusal(server, "single", sequence_id=3)
    y_from(server, "single", 1, sequence_id=3, **START, **END)
    assert "has ended" in refusal(server, "single", sequence_id=3)


def test_a_request_is_one_row(server):
    assert "batch size of 1" in refusal(server, "controls", [[1], [2]], sequence_id=1, **START)


def test_control_inputs_describe_each_slot(server):
    idle = [0, 5, 0, 0]
    assert y_from(server, "controls", 0, sequence_id=8, **START) == [1, 5, 1, 8]
    assert y_from(server, "controls", 0, sequence_id=9, **START) == [*idle, 1, 5, 1, 9]
    assert y_from(server, "controls", 0, sequence_id=8, **END) == [0, 6, 1, 8]
    assert y_from(server, "controls", 0, sequence_id=9, **END) == [*idle, 0, 6, 1, 9]


def test_a_new_sequence_waits_for_a_slot(server):
    y_from(server, "single", 1, sequence_id=1, **START)
    waiting = in_the_backlog(server, "single", 5, sequence_id=2, **START, **END)
    impatient = generate(server, "single", 1, sequence_id=3, timeout=20_000, **START)
    assert "did not answer" in impatient.json()["error"]
    assert y_from(server, "single", 2, sequence_id=1, **END)[0] == 12
    assert waiting.reply().json()["y"][0] == 5
    assert y_from(server, "single", 6, sequence_id=4, **START, **END)[0] == 6


def test_an_idle_sequence_expires_and_frees_its_slot(server):
    y_from(server, "brief", 1, sequence_id=1, **START)
    assert y_from(server, "brief", 2, sequence_id=2, **START, **END)[0] == 2
    assert "expired" in refusal(server, "brief", sequence_id=1)


def test_a_request_that_was_abandoned_ends_its_sequence(server, tmp_path):
    y_from(server, "single", 1, sequence_id=1, **START)
    pending = later(server, "single", 2, sequence_id=1, hold=str(tmp_path / "go"))
    noted(tmp_path / "go.began")
    pending.hang_up()
    following = later(server, "single", 5, sequence_id=2, **START, **END)
    wait_for_queue(server, "single", 1)
    (tmp_path / "go").touch()
    assert following.reply().json()["y"][0] == 5
    assert "has ended" in refusal(server, "single", sequence_id=1)


def test_a_call_that_outlasts_its_stream_keeps_the_sequence(server, tmp_path):
    hold = tmp_path / "go"
    assert streamed(server, "lingers", 1, sequence_id=1, hold=hold, **START) == [1]
    hold.touch()
    assert streamed(server, "lingers", 2, sequence_id=1, hold=hold, **END) == [2]


def test_an_ensemble_passes_the_sequence_on(server):
    y_from(server, "wrapped", 1, sequence_id=1, **START)
    assert y_from(server, "wrapped", 2, sequence_id=1, **END)[0] == 12


def test_a_lost_process_takes_only_its_own_sequences(server, tmp_path):
    _, pid = y_from(server, "pair", 1, sequence_id=1, **START)
    y_from(server, "pair", 1, sequence_id=2, **START)
    running = later(server, "pair", 2, sequence_id=1, hold=str(tmp_path / "never"))
    noted(tmp_path / "never.began")
    queued = later(server, "pair", 3, sequence_id=1)
    wait_for_queue(server, "pair", 1)
    os.kill(pid, signal.SIGKILL)
    assert running.reply().status_code == 500
    assert "lost with its process" in queued.reply().text
    assert "has ended" in refusal(server, "pair", sequence_id=1)
    assert y_from(server, "pair", 4, sequence_id=1, **START, **END)[0] == 4
    assert y_from(server, "pair", 2, sequence_id=2, **END)[0] == 12


def test_a_reload_ends_sequences_and_their_backlog(server, models):
    y_from(server, "rolled", 1, sequence_id=1, **START)
    waiting = in_the_backlog(server, "rolled", 1, sequence_id=2, **START, **END)
    write_python(models, "rolled", DIGITS + "# changed", PATIENT, THREAD)
    assert server.http.post("/v2/repository/models/rolled/load").status_code == 200
    assert "start again" in waiting.reply().text
    assert "has not started" in refusal(server, "rolled", sequence_id=1)


def test_several_workers_refuse_the_load(serve, repository):
    write_python(repository, "single", DIGITS, PATIENT, THREAD)
    server = serve(repository, "--workers=2", "--no-exit-on-error")
    eventually(lambda: "needs --workers 1" in statuses(server, "single")[1][1])
