"""A model that tests steer through its requests, and the means to hold it at a known point.

Each row of `x` is a number, which comes back multiplied by the model's factor. Some numbers also
tell the model to do something. The model notes its calls, loads and unloads in a journal.
"""

import contextlib
import http.client
import json
import re
import threading
from pathlib import Path

import httpx

from tests.support import PATIENCE_S, eventually, write_model

HOLD, RAISE, REFUSE, EXIT, SEGFAULT, HOLD_AGAIN = -1, -2, -3, -4, -5, -6

_SOURCE = """
import json
import resource
import signal
import sys

GATE = Path({gate!r})


def note(event, **facts):
    with (GATE / "journal").open("a") as journal:
        journal.write(json.dumps(dict(event=event, pid=os.getpid(), **facts)) + "\\n")


def wait_while(marker):
    while (GATE / marker).exists():
        time.sleep(0.005)


class Gated(Model):
    inputs = [TensorSpec("x", "INT64", None), TensorSpec("extra", "INT64", None, optional=True)]
    outputs = [TensorSpec("y", "INT64", None), TensorSpec("pid", "INT64", None)]

    def load(self):
        note("loading", factor={factor})
        wait_while("hold-load")
        if (GATE / "fail-load").exists() or (GATE / f"fail-load-{{os.getpid()}}").exists():
            raise RuntimeError("told not to load")

    def unload(self):
        note("unload", factor={factor})

    {prefix}def predict(self, inputs, context):
        x = inputs["x"]
        values = x.ravel().tolist()
        note("call", values=values)
        if -1 in values:
            wait_while("hold")
        if -6 in values:
            wait_while("hold-again")
        if -2 in values:
            x[...] = 0
            raise RuntimeError("told to raise")
        if -3 in values:
            raise InvalidInput("told to refuse")
        if -4 in values:
            sys.exit(3)
        if -5 in values:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.raise_signal(signal.SIGSEGV)
        y = x * {factor} + context.parameters.get("add", 0)
        return dict(y=y, pid=np.full_like(x, os.getpid()))
"""


class Gate:
    """One gated model. Its markers and journal lie outside the repository."""

    def __init__(self, repository, name="m"):
        self.name = name
        self.repository = Path(repository)
        self.folder = self.repository.with_name(f"gate-{name}")
        self.folder.mkdir(parents=True)
        self.forget()

    def write(self, version=1, config=None, factor=None, is_async=False):
        """The factor is the version's number, unless it is given."""
        source = _SOURCE.format(
            gate=str(self.folder), factor=factor or int(version), prefix="async " * is_async
        )
        return write_model(self.repository, self.name, source, version, config)

    def forget(self):
        (self.folder / "journal").write_text("")

    def events(self, kind):
        *lines, _unfinished = (self.folder / "journal").read_text().split("\n")
        return [entry for entry in map(json.loads, lines) if entry["event"] == kind]

    def calls(self):
        return [call["values"] for call in self.events("call")]

    @contextlib.contextmanager
    def marker(self, name):
        (self.folder / name).touch()
        try:
            yield
        finally:
            (self.folder / name).unlink()

    @contextlib.contextmanager
    def held(self, server, count=1):
        """Keep `count` calls inside the model; yield their `Pending` requests."""

        def holding():
            return [call for call in self.events("call") if call["values"] == [HOLD]]

        with self.marker("hold"):
            requests, before = [], len(holding())
            for number in range(before + 1, before + count + 1):
                requests.append(predict_later(server, self.name, [HOLD]))
                eventually(lambda n=number: len(holding()) == n, "the call to begin")
            yield requests

    def last_pid(self):
        return self.events("call")[-1]["pid"]


class Pending:
    """A request that has been sent on a connection of its own."""

    def __init__(self, server, path, body):
        self._connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE_S)
        self._connection.request("POST", path, json.dumps(body))

    def reply(self):
        with contextlib.closing(self._connection):
            reply = self._connection.getresponse()
            return httpx.Response(reply.status, headers=reply.getheaders(), content=reply.read())

    def hang_up(self):
        self._connection.close()


def predict_later(server, model, x):
    return Pending(server, f"/v1/models/{model}:predict", {"inputs": {"x": x}})


def tensor(name, data, shape=None):
    shape = [len(data)] if shape is None else shape
    return {"name": name, "datatype": "INT64", "shape": shape, "data": data}


def infer_later(server, model, x, shape=None, **body):
    body = {"inputs": [tensor("x", x, shape)], **body}
    return Pending(server, f"/v2/models/{model}/infer", body)


def outputs(reply):
    """A successful reply's outputs by name, in either dialect."""
    assert reply.status_code == 200, reply.text
    document = reply.json()
    found = document["outputs"]
    if "model_name" in document:
        return {output["name"]: output["data"] for output in found}
    return found if isinstance(found, dict) else {"y": found}  # A lone output goes unnamed.


def factor(server, model="m"):
    """Which files answer; None if none do."""
    reply = predict_later(server, model, [1]).reply()
    return outputs(reply)["y"][0] if reply.status_code == 200 else None


def statuses(server, model="m"):
    """State and reason by version, from the v2 index."""
    rows = server.http.post("/v2/repository/index").json()
    return {
        int(row["version"]): (row["state"], row.get("reason", ""))
        for row in rows
        if row["name"] == model and "version" in row
    }


def served(server, model="m"):
    return [number for number, (state, _) in statuses(server, model).items() if state == "READY"]


def metric(server, name, **labels):
    """The sum of the series that have these labels."""
    # A new connection each time, as the worker behind an old one may have been killed.
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    series = re.findall(rf"^tensorgate_{name}({{.*}})? (\S+)$", text, re.MULTILINE)
    wanted = [f'{key}="{value}"' for key, value in labels.items()]
    return sum(float(value) for found, value in series if all(x in found for x in wanted))


def wait_for_queue(server, model, depth):
    eventually(lambda: metric(server, "queue_depth", model=model) == depth, f"{depth} to wait")


@contextlib.contextmanager
def traffic(server, model="m", dialects=(predict_later, infer_later)):
    """Call the model throughout. None may fail. Yields the factors seen."""
    seen, failures, done = set(), [], threading.Event()

    def keep_calling(send):
        try:
            while not done.wait(0.003):
                three, six = outputs(send(server, model, [3, 6]).reply())["y"]
                assert six == 2 * three
                seen.add(three // 3)
        except Exception as error:
            failures.append(error)

    callers = [threading.Thread(target=keep_calling, args=[x]) for x in dialects]
    for caller in callers:
        caller.start()
    try:
        eventually(lambda: seen or failures, "the first reply")
        yield seen
    finally:
        done.set()
        for caller in callers:
            caller.join()
    assert not failures


def _stat(pid):
    """A process's state and parent."""
    try:
        state, parent, *_ = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (OSError, ValueError):
        return "X", 0
    return state, int(parent)


def is_running(pid):
    return _stat(pid)[0] not in "XZ"


def children_of(parent):
    pids = (int(entry.name) for entry in Path("/proc").iterdir() if entry.name.isdigit())
    return sorted(pid for pid in pids if _stat(pid)[1] == parent and is_running(pid))
