"""HTTP/1.1 on the wire: what clients other than the usual libraries may send."""

import json
import re
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse

import pytest

from tests.gates import HOLD, Gate, outputs, predict_later, wait_for_queue
from tests.http.fixtures import connect, read_reply
from tests.support import Server

BODY = b'{"instances": [2.0]}'
ANSWER = {"predictions": [3.0]}


def head(*headers, version="1.1", line="POST /v1/models/half_plus_two:predict"):
    return "\r\n".join([f"{line} HTTP/{version}", "Host: x", *headers, "", ""]).encode()


REQUEST = head(f"Content-Length: {len(BODY)}") + BODY


def statuses(replies):
    return [int(status) for status in re.findall(rb"HTTP/1.1 (\d+) ", replies)]


@pytest.fixture
def wire(demo):
    with connect(demo) as connection:
        yield connection


def until_closed(wire):
    with wire.makefile("rb") as stream:
        return stream.read()


def test_pipelined_requests_are_answered_in_order(wire):
    bodies = [b'{"instances": [%d]}' % number for number in (0, 2, 4)]
    closing = [(), (), ["Connection: close"]]
    wire.sendall(
        b"".join(
            head(f"Content-Length: {len(body)}", *more) + body
            for body, more in zip(bodies, closing, strict=True)
        )
    )
    _, *replies = until_closed(wire).split(b"HTTP/1.1 200 OK")
    answers = [json.loads(reply.partition(b"\r\n\r\n")[2])["predictions"] for reply in replies]
    assert answers == [[2.0], [3.0], [4.0]]


def test_a_request_may_arrive_a_byte_at_a_time_in_chunks_with_a_trailer(wire):
    wire.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    chunks = b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (BODY[:5], BODY[5:]))
    for byte in head("Transfer-Encoding: chunked") + chunks + b"0\r\nContent-Encoding: br\r\n\r\n":
        wire.sendall(bytes([byte]))
    assert read_reply(wire) == (200, ANSWER)
    wire.sendall(head(f"Content-Length: {len(BODY)}") + BODY)  # The trailer is not this one's.
    assert read_reply(wire) == (200, ANSWER)


def test_a_client_that_waits_is_told_to_continue(wire):
    wire.sendall(head(f"Content-Length: {len(BODY)}", "Expect: 100-continue"))
    assert wire.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    wire.sendall(BODY)
    assert read_reply(wire) == (200, ANSWER)


def test_a_body_that_is_too_large_is_not_asked_for(wire):
    wire.sendall(head(f"Content-Length: {2**40}", "Expect: 100-continue"))
    assert until_closed(wire).startswith(b"HTTP/1.1 413 ")


def test_http_1_0_gets_a_stream_without_chunks(wire):
    line = "POST /v2/models/half_plus_two/generate_stream"
    wire.sendall(head("Content-Length: 8", version="1.0", line=line) + b'{"x": 2}')
    assert until_closed(wire).endswith(
        b'\r\n\r\ndata: {"model_name":"half_plus_two","model_version":"1","y":3.0}\n\n'
    )


def test_head_has_no_body(wire):
    wire.sendall(head("Connection: close", line="HEAD /openapi.json"))
    reply = until_closed(wire)
    assert reply.startswith(b"HTTP/1.1 200 OK\r\n")
    assert reply.endswith(b"\r\n\r\n")


@pytest.mark.parametrize(
    "request_bytes",
    [
        b"\x16\x03\x01 this is TLS",
        head("Content-Length: 1", "Transfer-Encoding: chunked"),
        head("Content-Length: 1", "Content-Length: 2"),
        head(line="CONNECT localhost:1"),
    ],
)
def test_what_is_not_http_gets_a_400_and_the_connection_ends(wire, request_bytes):
    wire.sendall(request_bytes)
    reply = until_closed(wire)
    assert reply.startswith(b"HTTP/1.1 400 ")
    assert reply.endswith(b'{"error": "the request is not valid HTTP/1.1"}')


def test_a_long_head_is_refused_though_it_comes_in_one_piece(wire):
    wire.sendall(head("a: " + "b" * 70_000, line="GET /v2"))
    assert b"headers are past 65536 bytes" in until_closed(wire)


@pytest.mark.parametrize(
    "garbage",
    [
        b"GARBAGE\r\n\r\n",
        head(line="GET http://"),
        head("Transfer-Encoding: chunked") + b"not a size\r\n",
        b"GET /v2 HTTP/1.1\r\na: " + b"b" * (1 << 20),
    ],
    ids=["request line", "target", "chunk", "long head"],
)
@pytest.mark.parametrize("good", [1, 3])
def test_garbage_gets_its_400_after_the_replies_that_are_due(wire, good, garbage):
    wire.sendall(REQUEST * good + garbage)
    assert statuses(until_closed(wire)) == [200] * good + [400]


def test_a_request_that_was_refused_gets_no_second_reply_for_a_bad_chunk(wire):
    wire.sendall(head("Transfer-Encoding: chunked", "Content-Encoding: br"))
    assert read_reply(wire)[0] == 415
    wire.sendall(b"not a size\r\n")
    assert until_closed(wire) == b""


def test_a_pipeline_longer_than_what_is_read_ahead_is_answered_whole(wire):
    with ThreadPoolExecutor(1) as pool:
        replies = pool.submit(until_closed, wire)
        wire.sendall(head(line="GET /v2/health/live") * 1200)
        wire.sendall((head("Content-Length: 700000") + BODY.ljust(700_000)) * 4)
        wire.shutdown(socket.SHUT_WR)
        assert statuses(replies.result()) == [200] * 1204


def test_http_1_0_keeps_a_connection_alive_if_asked_and_is_not_told_to_continue(wire):
    length = f"Content-Length: {len(BODY)}"
    wire.sendall(head(length, "Connection: keep-alive", version="1.0") + BODY)
    with HTTPResponse(wire) as reply:
        reply.begin()
        assert (reply.headers["connection"], json.load(reply)) == ("keep-alive", ANSWER)
    wire.sendall(head("Content-Length: 8", "Expect: 100-continue", version="1.0"))
    assert not select.select([wire], [], [], 0.2)[0]
    wire.sendall(b"not JSON")
    assert statuses(until_closed(wire)) == [400]


@pytest.mark.parametrize(("version", "more"), [("1.1", ["Connection: close"]), ("1.0", [])])
def test_a_request_that_asks_for_the_close_is_the_last(wire, version, more):
    wire.sendall(head(f"Content-Length: {len(BODY)}", *more, version=version) + BODY + REQUEST)
    reply = until_closed(wire)
    assert statuses(reply) == [200]
    assert reply.endswith(b'connection: close\r\n\r\n{"predictions":[3.0]}')


def test_a_target_with_a_host_and_no_path_is_the_root(wire, demo):
    wire.sendall(head("Connection: close", line="GET http://x"))
    assert statuses(until_closed(wire)) == [demo.http.get("/").status_code]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    (gate := Gate(tmp_path_factory.mktemp("framing") / "models")).write()
    with Server(gate.folder, gate.repository) as server:
        yield server, gate
    assert "Traceback" not in server.log


def gated(number, padding=0):
    body = json.dumps({"inputs": {"x": [number]}}).encode() + b" " * padding
    return head(f"Content-Length: {len(body)}", line="POST /v1/models/m:predict") + body


@pytest.mark.parametrize(
    "sent",
    [gated(7, padding=4 << 20), gated(7) * 3, gated(7) + b"GARBAGE\r\n", gated(7) + gated(7)[:-1]],
    ids=["large", "pipelined", "garbage", "cut off"],
)
def test_a_hang_up_is_noticed(site, sent):
    server, gate = site
    with gate.held(server) as (running,):
        with connect(server) as wire:
            wire.sendall(sent)
            wait_for_queue(server, "m", 1)
        wait_for_queue(server, "m", 0)
    assert running.reply().is_success
    assert outputs(predict_later(server, "m", [8]).reply())["y"] == [8]
    assert [7] not in gate.calls()


def test_a_client_that_half_closes_gets_its_replies(site):
    server, gate = site
    with connect(server) as wire:
        with gate.marker("hold"):
            wire.sendall(gated(HOLD) + gated(5))
            wire.shutdown(socket.SHUT_WR)
            assert wire.recv(1, socket.MSG_PEEK) == b"H"  # The server checks that we are there.
        replies = until_closed(wire)
    assert replies.startswith(b"HTTP/1.1 200 OK\r\n")
    assert re.findall(rb'"y":\[(.*?)\]', replies) == [b"-1", b"5"]


def test_pipelined_requests_are_read_only_so_far_ahead(site):
    server, gate = site
    with gate.marker("hold"), connect(server) as wire:
        wire.sendall(gated(HOLD))
        wire.settimeout(0.5)
        with pytest.raises(TimeoutError):
            wire.sendall(gated(9, padding=100_000) * 640)


def test_our_own_failure_while_parsing_is_logged_and_is_a_500(serve):
    setup = """
        from tensorgate.http.wire.parser import RequestParser
        RequestParser.on_body = lambda self, body: 1 / 0
    """
    with connect(server := serve("--demo", setup=setup)) as wire:
        wire.sendall(REQUEST)
        assert statuses(until_closed(wire)) == [500]
    server.wait_for_log("ZeroDivisionError")
