"""HTTP/1.1 on the wire: what clients other than the usual libraries may send."""

import json
import socket

import pytest

from tests.gates import Gate, Pending, wait_for_queue
from tests.http.fixtures import connect, read_reply

BODY = b'{"instances": [2.0]}'
ANSWER = {"predictions": [3.0]}


def head(*headers, version="1.1", line="POST /v1/models/half_plus_two:predict"):
    return "\r\n".join([f"{line} HTTP/{version}", "Host: x", *headers, "", ""]).encode()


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


def test_a_hang_up_after_a_large_upload_is_noticed(repository, serve):
    (gate := Gate(repository)).write()
    server = serve(repository)
    with gate.held(server) as (running,):
        body = {"inputs": {"x": [7]}, "padding": " " * (4 << 20)}
        large = Pending(server, "/v1/models/m:predict", body)
        wait_for_queue(server, "m", 1)
        large.hang_up()
        wait_for_queue(server, "m", 0)
    assert running.reply().is_success
    assert [7] not in gate.calls()
