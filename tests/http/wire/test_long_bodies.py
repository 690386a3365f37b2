"""A long body is read past the parser, straight into the memory of its arrays."""

import json
import random
from http.client import HTTPResponse
from itertools import pairwise

import numpy as np
import pytest

from tensorgate.http.inference.body import JSON_LENGTH_HEADER, BodyParts
from tests.http.fixtures import INFER, JSON_LENGTH, PREDICT, ROWS, head, read_reply
from tests.http.tls import open_socket, tls_flags
from tests.support import Server, eventually, write_model

NEGATE = """
class Negate(Model):
    inputs = [TensorSpec("x", "FP32", [-1])]
    outputs = [TensorSpec("y", "FP32", [-1])]

    def predict(self, inputs):
        inputs["x"] *= -1
        return {"y": inputs["x"]}
"""
CENSUS = """
import gc

from tensorgate.http.wire.connection import Connection

class Census(Model):
    inputs = [TensorSpec("x", "FP32", [-1])]
    outputs = [TensorSpec("connections", "INT64", [1])]

    def load(self):
        gc.disable()

    def predict(self, inputs):
        return {"connections": [sum(type(x) is Connection for x in gc.get_objects())]}
"""
SHORT = head(PREDICT, {"Content-Length": len(json.dumps(ROWS))}) + json.dumps(ROWS).encode()


@pytest.fixture(scope="module", params=["http", "https"])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    write_model(folder / "models", "echo", NEGATE)
    flags = tls_flags(folder) if request.param == "https" else ()
    with Server(folder, folder / "models", *flags, "--max-held-size=16MiB") as server:
        yield server
    assert "Traceback" not in server.log


def binary_request(values, path=INFER, spaces=0):
    size = {"binary_data_size": values.nbytes}
    tensor = {"name": "x", "datatype": "FP32", "shape": values.shape, "parameters": size}
    text = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}})
    body = text.encode() + b" " * spaces + values.tobytes()
    return head(path, {"Content-Length": len(body), JSON_LENGTH: len(text) + spaces}) + body


def read_binary_reply(connection):
    with HTTPResponse(connection) as reply:
        reply.begin()
        assert reply.status == 200
        return np.frombuffer(reply.read()[int(reply.headers[JSON_LENGTH]) :], np.float32)


def held_bytes(server):
    with open_socket(server) as connection, HTTPResponse(connection) as reply:
        connection.sendall(b"GET /metrics HTTP/1.1\r\n\r\n")
        reply.begin()
        lines = reply.read().decode().splitlines()
    return next(float(x.split()[-1]) for x in lines if x.startswith("tensorgate_held_bytes"))


@pytest.mark.parametrize("path", [INFER, INFER + "?"], ids=["fast", "app"])
def test_bodies_of_any_length_in_any_pieces_share_a_connection(server, path):
    chance = random.Random(0)
    with open_socket(server) as connection:
        for count in (8000, 8200, 16_300, 16_400, 150_528, 300_000, 1_200_000):
            values = np.arange(count, dtype=np.float32)
            sent = binary_request(values, path, spaces=chance.randrange(16))
            cuts = [0, *sorted(chance.sample(range(len(sent)), 5)), len(sent)]
            for start, end in pairwise(cuts):
                connection.sendall(sent[start:end])
            assert np.array_equal(read_binary_reply(connection), -values)
    eventually(lambda: held_bytes(server) == 0)


def test_what_follows_a_long_body_is_the_next_request(server):
    body = json.dumps(ROWS).encode().rjust(600_000)
    long = head(PREDICT, {"Content-Length": len(body)}) + body
    with open_socket(server) as connection, connection.makefile("rb") as replies:
        connection.sendall(long + SHORT + long + b"garbage\r\n\r\n")
        text = replies.read()
    assert text.count(b'{"predictions":[-1.0]}') == 3
    assert text.count(b"HTTP/1.1 400") == 1


@pytest.mark.parametrize("count", [150_528, 1_200_000])
def test_the_budget_counts_what_has_come_and_a_pause_changes_nothing(server, count):
    values = np.arange(count, dtype=np.float32)
    sent = binary_request(values)
    start = sent.index(b"\r\n\r\n") + 4
    with open_socket(server) as connection:
        connection.sendall(sent[:start])
        for done, end in pairwise([0, 10, 40_000, 400_000, 500_000]):
            connection.sendall(sent[start + done : start + end])
            eventually(lambda end=end: held_bytes(server) == end)
        connection.sendall(sent[start + end :])
        assert np.array_equal(read_binary_reply(connection), -values)
    eventually(lambda: held_bytes(server) == 0)


def test_a_body_that_is_refused_half_way_is_skipped_to_its_end(server):
    """The rest looks like requests, and none of them may run."""
    body = (SHORT * 200_000)[: 9 << 20]
    sent = head(INFER, {"Content-Length": len(body), JSON_LENGTH: 0}) + body
    with open_socket(server) as first, open_socket(server) as second:
        first.sendall(sent[:-1])
        eventually(lambda: held_bytes(server) == len(body) - 1)
        second.sendall(sent)
        # The second is refused for want of room, or the first is dropped as a slow upload.
        with HTTPResponse(second) as reply:
            reply.begin()
            refused = second if reply.status == 503 else first
            reply.read()
        if refused is first:
            first.sendall(sent[-1:])
            assert read_reply(first)[0] == 408
        refused.sendall(binary_request(np.float32([7])))
        assert read_binary_reply(refused).tolist() == [-7]
    eventually(lambda: held_bytes(server) == 0)


@pytest.mark.parametrize("has_tls", [False, True])
def test_a_closed_connection_is_freed_with_no_collection(tmp_path, has_tls):
    def count_connections():
        with open_socket(server) as connection, HTTPResponse(connection) as reply:
            connection.sendall(SHORT)
            reply.begin()
            return json.load(reply)["predictions"]

    write_model(tmp_path / "models", "echo", CENSUS)
    sent = binary_request(np.zeros(150_528, np.float32))
    with Server(tmp_path, tmp_path / "models", *(tls_flags(tmp_path) if has_tls else ())) as server:
        server.http.close()
        for end in (0, len(sent) // 2, len(sent)):
            with open_socket(server) as connection:
                connection.sendall(sent[:end])
        eventually(lambda: count_connections() == [1])


def test_a_promise_gets_no_memory_until_a_part_has_come():
    parts = BodyParts({b"content-length": b"1600"})
    parts.add(bytes(99))
    assert parts.room() is None
    parts.add(b"1")
    assert len(parts.room()) == 1500


@pytest.mark.parametrize("json_length", range(17))
def test_the_binary_part_stays_where_it_was_read_and_is_aligned(json_length):
    sent = bytes(range(json_length + 64))
    parts = BodyParts(
        {b"content-length": b"%d" % len(sent), JSON_LENGTH_HEADER: b"%d" % json_length}
    )
    parts.add(sent[:8])
    room = parts.room()
    room[:] = sent[8:]
    parts.size += len(room)
    body = parts.take_body(lambda size: None)
    array = np.frombuffer(body.binary, np.float64)
    assert (body.json, array.tobytes()) == (sent[:json_length], sent[json_length:])
    assert array.flags.behaved
    assert np.shares_memory(array, np.asarray(room))
