"""A large request runs in parts, and other callers get their turns between them."""

import asyncio
import threading
from dataclasses import replace

import httpx
import numpy as np

from tensorgate.contract import Request
from tensorgate.engine.parts import split
from tensorgate.runtimes.python.runtime import PythonRuntime
from tests.runtimes.in_process import serving
from tests.support import eventually, write_model

ECHO = """
class Echo(Model):
    inputs = outputs = [TensorSpec("text", "BYTES", [-1])]

    def predict(self, inputs):
        return inputs
"""


def parts_of(texts, max_rows):
    return split(Request({"text": np.array(texts, object)}, ()), len(texts), max_rows)


def test_parts_are_sorted_and_bounded_by_rows_and_by_size():
    assert parts_of([b"ccc", b"a", b"bb"], 3) == []
    assert parts_of([b"ccc", b"a", b"bb"], 2) == [[1, 2], [0]]
    assert list(map(len, parts_of([b"a" * 10**6] * 14, 64))) == [6, 6, 2]


def test_a_single_query_does_not_wait_for_a_bulk_request(repository, monkeypatch):
    start, run, calls = PythonRuntime.start, PythonRuntime.run, []
    has_begun, may_go = threading.Event(), threading.Event()

    async def start_listed(self):
        await start(self)
        signature = replace(self.description.signature(), listed_rows=2)
        self.description = replace(self.description, signatures={signature.name: signature})

    def run_gated(self, request):
        calls.append(b"".join(request.inputs["text"]))
        has_begun.set()
        assert may_go.wait(40)
        return run(self, request)

    monkeypatch.setattr(PythonRuntime, "start", start_listed)
    monkeypatch.setattr(PythonRuntime, "run", run_gated)
    write_model(repository, "echo", ECHO)
    bulk = ["ccc", "a", "dddd", "bb", "eeeee", "ffffff"]

    def is_queued():
        return 'queue_depth{model="echo"} 1' in client.get("/metrics").text

    async def call(app):
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://t") as c:

            def predict(texts):
                body = {"instances": texts}
                return asyncio.create_task(c.post("/v1/models/echo:predict", json=body))

            first = predict(bulk)
            await asyncio.to_thread(has_begun.wait, 40)
            second = predict(["?"])
            await asyncio.to_thread(eventually, is_queued)
            may_go.set()
            return [(await x).json()["predictions"] for x in (first, second)]

    with serving(repository) as client:
        assert client.portal.call(call, client.app) == [bulk, ["?"]]
    assert calls == [b"abb", b"?", b"cccdddd", b"eeeeeffffff"]
