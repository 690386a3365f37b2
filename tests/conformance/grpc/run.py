#!/usr/bin/env python3
"""Black-box gRPC checks for a running inference server, through the real clients' own stubs.

    pip install 'tritonclient[grpc]' tensorflow-serving-api
    run.py HOST:PORT CASES.jsonl... [--only TEXT] [--peer]

Only the TF-Serving cases need the last package. It brings in `tensorflow`; where `tensorflow-cpu`
is already installed, add it with --no-deps.

A case names its `rpc`, and has a `request`, a stream's `requests` or exact bytes in `request_hex`.
Messages are protobuf JSON. `expect` has the status `code`, words that an error mentions, and a part
of the `reply` or `replies`. `departs` says why the real server fails the case.
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import queue
import struct
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import json_format, message_factory
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError, Message

from tensorgate.protocols.messages import POOL

TIMEOUT_S = 20
STUB_MODULES = {
    "GRPCInferenceService": "tritonclient.grpc.service_pb2",
    "PredictionService": "tensorflow_serving.apis.prediction_service_pb2",
    "ModelService": "tensorflow_serving.apis.model_service_pb2",
}
# Datatype: its field in InferTensorContents, and its struct code.
TYPED = {
    "BOOL": ("bool_contents", "?"),
    "INT8": ("int_contents", "b"),
    "INT16": ("int_contents", "h"),
    "INT32": ("int_contents", "i"),
    "INT64": ("int64_contents", "q"),
    "UINT8": ("uint_contents", "B"),
    "UINT16": ("uint_contents", "H"),
    "UINT32": ("uint_contents", "I"),
    "UINT64": ("uint64_contents", "Q"),
    "FP32": ("fp32_contents", "f"),
    "FP64": ("fp64_contents", "d"),
}
SILENCE = {"UNAVAILABLE", "DEADLINE_EXCEEDED"}
BULK_FIELDS = {"raw_input_contents", "raw_output_contents", "tensor_content"}


def find_method(rpc: str) -> MethodDescriptor:
    service, name = rpc.split("/")
    if service == "Health":
        return POOL.FindMethodByName(f"grpc.health.v1.Health.{name}")
    module = importlib.import_module(STUB_MODULES[service])
    return module.DESCRIPTOR.services_by_name[service].methods_by_name[name]


def repeated(value: Any, times: int, bulk: bool = False) -> Any:
    """Repeat each raw tensor, whose base64 must have no padding, to make a short case large."""
    if isinstance(value, dict):
        return {key: repeated(item, times, key in BULK_FIELDS) for key, item in value.items()}
    if isinstance(value, list):
        return [repeated(item, times, bulk) for item in value]
    return value * times if bulk else value


def make_raw(reply: Message) -> None:
    """Move typed contents to raw_output_contents. A reply that has both is left to fail."""
    if reply.raw_output_contents:
        return
    for output in reply.outputs:
        if output.datatype == "BYTES":
            part = b"".join(
                struct.pack("<I", len(item)) + item for item in output.contents.bytes_contents
            )
        else:
            field, code = TYPED[output.datatype]
            values = getattr(output.contents, field)
            part = struct.pack(f"<{len(values)}{code}", *values)
        reply.raw_output_contents.append(part)
        output.ClearField("contents")


def as_json(reply: Message) -> dict[str, Any]:
    options = {"always_print_fields_with_no_presence": True, "preserving_proto_field_name": True}
    return json.loads(json_format.MessageToJson(reply, indent=None, **options))


def differences(want: Any, got: Any, at: str = "$") -> Iterator[str]:
    """Yield each place where `got` lacks what `want` has. A null in `want` demands absence."""
    if type(want) is not type(got):
        yield f"{at}: wanted {want!r:.80}, got {got!r:.80}"
    elif isinstance(want, dict):
        for key, item in want.items():
            yield from differences(item, got.get(key), f"{at}.{key}")
    elif isinstance(want, list):
        if len(want) != len(got):
            yield f"{at}: wanted {len(want)} items, got {len(got)}"
        for index, pair in enumerate(zip(want, got, strict=False)):
            yield from differences(*pair, f"{at}[{index}]")
    elif repr(want) != repr(got):  # tells -0.0 from 0.0
        yield f"{at}: wanted {want!r:.80}, got {got!r:.80}"


def converse(
    call: Any, requests: list[bytes], case: dict[str, Any], replies: list[bytes], **options: Any
) -> None:
    """Run one stream, adding its replies to `replies`. Its status, unless OK, is raised."""
    outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
    stream = call(iter(outbox.get, None), **options)
    try:
        for request in requests:
            outbox.put(request)
            if case.get("lockstep") and (reply := next(stream, None)) is not None:
                replies.append(reply)
        if not case.get("keep_open"):
            outbox.put(None)
        for reply in stream:
            replies.append(reply)
            if len(replies) == case.get("cancel_after"):
                stream.cancel()
    finally:
        outbox.put(None)


def exchange(channel: grpc.Channel, case: dict[str, Any]) -> tuple[str, str, list[Message]]:
    """Make the case's call; return its status code, the status text and the replies."""
    method = find_method(case["rpc"])
    path = f"/{method.containing_service.full_name}/{method.name}"
    request_type = message_factory.GetMessageClass(method.input_type)
    if "request_hex" in case:
        requests = [bytes.fromhex(case["request_hex"])]
    else:
        documents = case["requests"] if method.client_streaming else [case["request"]]
        requests = [
            json_format.ParseDict(item, request_type()).SerializeToString() for item in documents
        ]
    options = {
        "timeout": case.get("deadline_s", TIMEOUT_S),
        "metadata": tuple(case.get("metadata", {}).items()),
        "compression": grpc.Compression[case["compress"].title()] if "compress" in case else None,
    }
    code, details, replies = "OK", "", []
    try:
        if method.client_streaming:
            converse(channel.stream_stream(path), requests, case, replies, **options)
        else:
            replies.append(channel.unary_unary(path)(requests[0], **options))
    except grpc.RpcError as error:
        code, details = error.code().name, error.details() or ""
    return (
        code,
        details,
        list(map(message_factory.GetMessageClass(method.output_type).FromString, replies)),
    )


def is_reachable(channel: grpc.Channel) -> bool:
    """A server that is up refuses a method that it lacks, even if it is slow or unavailable."""
    try:
        channel.unary_unary("/conformance.Absent/Absent")(b"", timeout=5)
    except grpc.RpcError as error:
        return error.code().name not in SILENCE
    return True


def wording(words: list[str], text: str, peer: bool, at: str) -> list[str]:
    if not text:
        return [f"{at}: wanted an error's text, got none"]
    missing = [] if peer else [word for word in words if word.lower() not in text.lower()]
    return [f"{at}: error does not mention {word!r}: {text:.160}" for word in missing]


def stream_faults(wanted: list[dict[str, Any]], got: list[dict[str, Any]], peer: bool) -> list[str]:
    found = [] if len(wanted) == len(got) else [f"wanted {len(wanted)} replies, got {len(got)}"]
    for index, (want, reply) in enumerate(zip(wanted, got, strict=False)):
        want = dict(want)
        if "error_mentions" in want:
            found += wording(
                want.pop("error_mentions"), reply["error_message"], peer, f"$[{index}]"
            )
        else:
            want["error_message"] = ""
        found += differences(want, reply, f"$[{index}]")
    return found


def request_id(reply: dict[str, Any]) -> str:
    return reply.get("infer_response", {}).get("id", "")


def faults(channel: grpc.Channel, case: dict[str, Any], peer: bool) -> list[str]:
    case = repeated(case, case.get("repeat", 1))
    expect = case["expect"]
    try:
        code, details, messages = exchange(channel, case)
        if code == "OK" and expect.get("either_form"):
            make_raw(messages[0])
        replies = list(map(as_json, messages))
    except (DecodeError, json_format.Error, struct.error, KeyError, TypeError) as error:
        return [f"unreadable case or reply: {error!r:.160}"]
    if code in SILENCE and not is_reachable(channel):
        return [f"no server: {details:.160}"]
    if code not in (expect["code"] if isinstance(expect["code"], list) else [expect["code"]]):
        return [f"status {code}, wanted {expect['code']}: {details:.160}"]
    found = []
    if "error_mentions" in expect:
        found += wording(expect["error_mentions"], details, peer, "status")
    if "reply" in expect and code == "OK":
        found += differences(expect["reply"], replies[0])
    if "replies" in expect:
        wanted = expect["replies"]
        if expect.get("interleaved"):  # a stable sort keeps each request's own order
            wanted, replies = sorted(wanted, key=request_id), sorted(replies, key=request_id)
        found += stream_faults(wanted, replies, peer)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("address", metavar="HOST:PORT")
    parser.add_argument("files", type=Path, nargs="+", metavar="CASES.jsonl")
    parser.add_argument("--only", default="", help="run the cases whose id contains this")
    parser.add_argument(
        "--peer", action="store_true", help="skip deliberate departures and error wording"
    )
    args = parser.parse_args()
    os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="0")  # a quiet import
    lines = [
        line for file in args.files for line in file.read_text("utf-8").split("\n") if line.strip()
    ]
    cases = [case for case in map(json.loads, lines) if args.only in case["id"]]
    cases = [case for case in cases if not (args.peer and "departs" in case)]
    options = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]
    failed = 0
    with grpc.insecure_channel(args.address, options) as channel:
        for case in cases:
            if found := faults(channel, case, args.peer):
                failed += 1
                print(f"FAIL {case['id']}: {'; '.join(found[:3])}", flush=True)
    if len(cases) < len(lines):
        print(f"{len(lines) - len(cases)} skipped")
    print(f"{len(cases) - failed} passed, {failed} failed")
    return 1 if failed or not cases else 0


if __name__ == "__main__":
    sys.exit(main())
