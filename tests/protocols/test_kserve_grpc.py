"""The gRPC codec, judged by Triton's own message classes."""

import contextlib
import random
import tracemalloc

import numpy as np
import pytest
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse

from tensorgate.contract import DEFAULT_SIGNATURE, Description, Response, Signature
from tensorgate.errors import InvalidInput
from tensorgate.protocols.kserve import grpc_infer, grpc_message
from tensorgate.protocols.messages import POOL
from tensorgate.tensors.datatypes import DATATYPES, object_array
from tensorgate.tensors.spec import TensorSpec
from tensorgate.tensors.table import Table
from tensorgate.util.protobuf.wire import delimited
from tests.grpc.support import filled

FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(["INT8", "INT16", "INT32"], "int_contents"),
    **dict.fromkeys(["UINT8", "UINT16", "UINT32"], "uint_contents"),
    **{name: f"{name.lower()}_contents" for name in ("INT64", "UINT64", "FP32", "FP64", "BYTES")},
}
SPECS = [TensorSpec(name, name, None, optional=True) for name in FIELDS]
ANY_TYPE = Description.of("test", SPECS, [TensorSpec("y", "FP32", None)])


def decode(data, description=ANY_TYPE):
    return grpc_infer.decode(grpc_message.parse(data), description, always_raw=False)


def request(*inputs, **fields):
    return filled(
        ModelInferRequest, model_name="m", inputs=list(inputs), **fields
    ).SerializeToString()


def entry(datatype, size, name=None, **fields):
    return {"name": name or datatype, "datatype": datatype, "shape": [size], **fields}


def typed(datatype, values, name=None, **fields):
    return entry(datatype, len(values), name, contents={FIELDS[datatype]: values}, **fields)


def reply(call, outputs, parameters=None):
    return ModelInferResponse.FromString(call.reply(Response(outputs, "m", 3, parameters)))


def random_values(name, size):
    generator, datatype = np.random.default_rng(0), DATATYPES[name]
    if name == "BYTES":
        return object_array([b"\xff\0" * n for n in generator.integers(0, 9, size).tolist()])
    if datatype.kind != "integer":
        return generator.normal(size=size).clip(0).astype(datatype.dtype)
    values = generator.integers(datatype.lowest, datatype.highest, size, datatype.dtype, True)
    return values >> generator.integers(0, 8 * values.itemsize, size, datatype.dtype)


@pytest.mark.parametrize("size", [0, 5, 20_000, 300_000])
@pytest.mark.parametrize("name", FIELDS)
def test_typed_values_survive_both_ways_at_any_size(name, size, monkeypatch):
    monkeypatch.setattr(grpc_message, "_LARGEST_WHOLE_CONTENTS", 100_000)
    values = random_values(name, size // 5 if name == "BYTES" else size)
    call = decode(request(typed(name, values.tolist())))
    array = call.request.inputs[name]
    assert (array.dtype, array.flags.behaved) == (values.dtype, True)
    assert np.array_equal(array, values)
    (output,) = reply(call, {"y": array}).outputs
    assert output.HasField("contents")
    assert getattr(output.contents, FIELDS[name]) == values.tolist()


@pytest.mark.parametrize("size", [3, 100_000])
@pytest.mark.parametrize("padding", ["", "1", "12", "123"])
def test_a_raw_input_is_writable_and_aligned(size, padding):
    values = random_values("FP64", size)
    call = decode(request(entry("FP64", size), id=padding, raw_input_contents=[values.tobytes()]))
    array = call.request.inputs["FP64"]
    assert array.flags.behaved
    answer = reply(call, {"y": array[::-1]})
    assert (answer.id, answer.model_name, answer.model_version) == (padding, "m", "3")
    assert answer.raw_output_contents == [values[::-1].tobytes()]


@pytest.mark.parametrize("size", [3, 100_000])
def test_empty_contents_may_stand_beside_raw_values(size):
    call = decode(request(entry("UINT8", size, contents={}), raw_input_contents=[b"\7" * size]))
    assert reply(call, call.request.inputs).raw_output_contents == [b"\7" * size]


def test_a_large_raw_tensor_is_copied_once_each_way():
    size = 4 << 20
    data = request(entry("UINT8", size), raw_input_contents=[bytes(size)])
    assert not grpc_message.parse(data).envelope.raw_input_contents
    tracemalloc.start()
    try:
        call = decode(data)
        call.reply(Response(call.request.inputs, "m", 1))
        assert tracemalloc.get_traced_memory()[1] < 2.1 * size
    finally:
        tracemalloc.stop()


def test_one_output_with_no_typed_field_makes_the_whole_reply_raw():
    call = decode(request(typed("FP32", [1])))
    answer = reply(call, {"a": np.ones(1, np.int8), "b": np.ones(1, np.float16)})
    assert answer.raw_output_contents == [b"\1", b"\0\x3c"]
    assert not any(output.HasField("contents") for output in answer.outputs)


def test_response_parameters_keep_their_types():
    given = {"yes": False, "n": -3, "x": 0.5, "text": "é", "list": [1], "huge": 2**70}
    found = reply(decode(request()), {}, given).parameters
    assert {key: (x.ListFields()[0][0].name, x.ListFields()[0][1]) for key, x in found.items()} == {
        "yes": ("bool_param", False),
        "n": ("int64_param", -3),
        "x": ("double_param", 0.5),
        "text": ("string_param", "é"),
        "list": ("string_param", "[1]"),
        "huge": ("string_param", str(2**70)),
    }


def test_a_table_is_arranged_and_its_json_cells_are_read():
    specs = {"age": TensorSpec("age", "FP64", (-1,)), "town": TensorSpec("town", "BYTES", (-1,))}
    signature = Signature(DEFAULT_SIGNATURE, specs, {}, table=Table(specs))
    as_json = {"content_type": {"string_param": "pd_json"}}
    towns = typed("BYTES", [b'"Oslo"', b"null"], "town", parameters=as_json)
    data = request(towns, typed("INT32", [30, 40], "age"))
    inputs = decode(data, Description("test", {DEFAULT_SIGNATURE: signature})).request.inputs
    assert inputs["town"].tolist() == [b"Oslo", None]
    assert (inputs["age"].dtype, inputs["age"].tolist()) == (np.float64, [30, 40])


def with_parameter(key, **value):
    return request(parameters={key: value})


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: with_parameter("priority", int64_param=-1), "priority"),
        (lambda: with_parameter("seed", uint64_param=1), "'seed' must be a bool_param"),
        (lambda: with_parameter("seed"), "'seed' must be a bool_param"),
        (lambda: with_parameter("triton_enable_empty_final_response", int64_param=1), "true or"),
        (lambda: with_parameter("text", string_param="a" * (5 << 20)), "4194304 bytes"),
        (lambda: b"\x2a\x00" * 70_000, "65536 fields"),
        (lambda: delimited(5, b"\x18\x01" * 70_000), "65536 fields"),
        (lambda: delimited(6, b"\x12\x00" * 70_000), "65536 fields"),
        (lambda: request({**entry("FP32", 1), "shape": [1] * 100_000}), "the limit is 32"),
        (lambda: request({**typed("INT64", [1] * 10**6), "shape": [2]}), "takes 2 elements"),
        (lambda: request({**typed("INT64", [1]), "shape": [2**31 - 1]}), "got 1$"),
        (lambda: request(typed("INT8", [1] * 300_000 + [128])), "128 is out of range for INT8"),
    ],
)
def test_what_is_refused(make, words):
    with pytest.raises(InvalidInput, match=words):
        decode(make())


def outcome_of(data):
    with contextlib.suppress(InvalidInput):
        call = decode(data)
        call.reply(Response(dict.fromkeys(call.request.outputs, np.ones(3, "f")), "m", 1))
        inputs = {name: (x.shape, x.tolist()) for name, x in call.request.inputs.items()}
        return repr((call.request.id, call.request.parameters, inputs, call.wants_typed))
    return None


def test_mutated_messages_are_read_or_refused_alike_whole_and_in_slices(monkeypatch):
    parameters = {"timeout": {"int64_param": 5}, "tone": {"string_param": "dry"}}
    outputs = [{"name": "y", "parameters": {"classification": {"int64_param": 2}}}]
    seeds = [
        request(*(typed(x, random_values(x, 9).tolist()) for x in ("INT16", "BYTES", "FP32"))),
        request(typed("UINT64", [2**63, 1, 300] * 3), typed("BOOL", [True] * 20), outputs=outputs),
        request(
            *(entry("BYTES", 1), entry("INT16", 2)),
            raw_input_contents=[b"\2\0\0\0hi", b"abcd"],
            parameters=parameters,
            id="7",
        ),
    ]
    generator, messages = random.Random(0), []
    for _ in range(4000):
        data = bytearray(generator.choice(seeds))
        for _ in range(generator.randint(0, 2)):
            at = generator.randrange(len(data))
            other = generator.choice([generator.randbytes(1), b"\xff" * 9, b"", data[at // 2 : at]])
            data[at : at + generator.choice([0, 1, 1, 1])] = other
        messages.append(bytes(data))
    whole = list(map(outcome_of, messages))
    monkeypatch.setattr(grpc_message, "_LARGEST_WHOLE", 0)
    monkeypatch.setattr(grpc_message, "_LARGEST_WHOLE_CONTENTS", 0)
    monkeypatch.setattr(grpc_message, "SLICE_BYTES", 16)
    assert 1000 < sum(map(bool, whole)) < 3000
    for data, expected in zip(messages, whole, strict=True):
        assert outcome_of(data) == expected, data.hex()


def test_our_schemas_fields_are_tritons():
    def compare(ours, theirs):
        for field in ours.fields:
            other = theirs.fields_by_name[field.name]
            assert (field.number, field.type) == (other.number, other.type), field.full_name
            assert (field.default_value == []) == (other.default_value == []), field.full_name
            for value in field.enum_type.values if field.enum_type else ():
                assert value.number == other.enum_type.values_by_name[value.name].number
            if field.message_type:
                compare(field.message_type, other.message_type)

    service = ModelInferRequest.DESCRIPTOR.file.services_by_name["GRPCInferenceService"]
    for theirs in service.methods:
        ours = POOL.FindMethodByName(theirs.full_name)
        compare(ours.input_type, theirs.input_type)
        if not ours.name.startswith("RepositoryModel"):  # These responses are KServe's.
            compare(ours.output_type, theirs.output_type)
