"""The gRPC codecs of TF-Serving and MindSpore, with no server."""

import random
import sys
import tracemalloc
import warnings
from dataclasses import replace

import numpy as np
import pytest
from google.protobuf.message import DecodeError

from tensorgate.contract import Address, Description, Response, Signature
from tensorgate.errors import Fault, InvalidInput, Origin
from tensorgate.protocols import protobuf
from tensorgate.protocols.messages import message_class
from tensorgate.protocols.mindspore import predict as mindspore
from tensorgate.protocols.protobuf import Encoded, Message
from tensorgate.protocols.tfserving import grpc as codec
from tensorgate.protocols.tfserving.metadata import signature_defs
from tensorgate.protocols.tfserving.tensor_proto import _NAMES, TensorReader, write_tensor
from tensorgate.tensors.datatypes import DATATYPES, object_array
from tensorgate.tensors.spec import TensorSpec
from tensorgate.tensors.table import Table
from tensorgate.util.protobuf.wire import delimited, varint

TensorProto = message_class("tensorflow.TensorProto")
PredictRequest = message_class("tensorflow.serving.PredictRequest")
MindSporeRequest = message_class("ms_serving.PredictRequest")
LIMIT = 1 << 20
NAMES = [name for name in DATATYPES if name != "BF16"]


def takes(*specs, table=False):
    signature = Signature.of(specs, specs)
    signature = replace(signature, table=Table(signature.inputs) if table else None)
    return Description("test", {signature.name: signature})


def any_input(name):
    variants = [TensorSpec(name, datatype, None) for datatype in DATATYPES]
    return replace(Signature.of(variants[:1], variants[:1]), variants={name: variants})


ANY = any_input("x")


def read(data):
    return TensorReader(Encoded(data, LIMIT), ANY).read(Message.parse(data), "x")


def write(array, as_content=False):
    return b"".join(write_tensor(array, as_content))


def random_array(rng, name, shape=None):
    shape = rng.integers(0, 4, rng.integers(0, 4)) if shape is None else shape
    count, dtype = int(np.prod(shape)), DATATYPES[name].dtype
    if name == "BYTES":
        items = [rng.bytes(rng.choice([0, 2, 200])) + b"\0" * (x % 2) for x in range(count)]
        return object_array(items).reshape(shape)
    octets = np.frombuffer(rng.bytes(count * dtype.itemsize), np.uint8)
    return (octets & 1 if name == "BOOL" else octets).view(dtype).reshape(shape)


def assert_same(came, expected):
    assert (came.dtype, came.shape) == (expected.dtype, expected.shape)
    if came.dtype == object:
        assert came.tolist() == expected.tolist()
    else:
        assert came.tobytes() == expected.tobytes()


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, size = rng.randrange(len(data) + 1), rng.choice([0, 1, 1, 1, 3])
        start = rng.randrange(len(data) + 1)
        new = [rng.randbytes(size), b"\xff" * 9, b"\0" * size, b"", data[start : start + 12]]
        data[at : at + size] = rng.choice([*new, new[0], new[0]])
    return bytes(data)


@pytest.mark.parametrize("as_content", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_a_tensor_of_several_slices_is_read_as_it_was_written(name, as_content):
    array = random_array(np.random.default_rng(0), name, (2, protobuf.AT_ONCE // 2 + 9)).T
    came = read(TensorProto.FromString(write(array, as_content)).SerializeToString())
    assert_same(came, array)
    assert came.flags.writeable


@pytest.mark.parametrize("name", DATATYPES)
def test_metadata_names_each_datatype_as_tensorflow_does(name):
    (signature,) = signature_defs(takes(TensorSpec("x", name, None))).values()
    code = TensorProto(dtype=signature["inputs"]["x"]["dtype"]).dtype
    assert _NAMES[code] == name


def test_the_last_string_repeats_whole():
    shape = {"dim": [{"size": 3}]}
    tensor = TensorProto(dtype="DT_STRING", tensor_shape=shape, string_val=[b"a", b"b\0"])
    assert read(tensor.SerializeToString()).tolist() == [b"a", b"b\0", b"b\0"]


def test_fields_may_come_in_any_order_in_pieces_and_not_packed():
    dims = [delimited(2, delimited(2, b"\x08" + varint(size))) for size in (2, 3)]
    values = [b"\x38" + varint(-1), delimited(7, b"\x02\x03"), b"\x38\x04", b"\xf8\x7f\x01"]
    data = b"".join([b"\x08\x01", values[0], dims[0], *values[1:], dims[1], b"\x08\x03"])
    assert read(data).tolist() == [[-1, 2, 3], [4, 4, 4]]
    spec = delimited(1, b"m") + delimited(2, b"\x08\x05") + delimited(4, b"live")
    assert codec.read_address(delimited(1, spec)) == Address("m", None, "live")
    assert codec.read_address(delimited(1, spec) + delimited(1, b"\x12\x00")) == Address("m", 0)


@pytest.mark.parametrize(
    ("shape", "fields", "text"),
    [
        ([1], {}, "it has no dtype"),
        ([1], {"dtype": "DT_COMPLEX64"}, "dtype 8 is not supported"),
        ([1] * 33, {"dtype": "DT_FLOAT"}, "has rank 33"),
        ([2**32, 2**32], {"dtype": "DT_FLOAT"}, "is past the limit"),
        ([0], {"dtype": "DT_FLOAT", "float_val": [1]}, "holds 0 elements, but float_val has 1"),
        ([0], {"dtype": "DT_FLOAT", "tensor_content": b"1234"}, "takes 0 bytes, got 4"),
        ([1], {"dtype": "DT_BOOL", "tensor_content": b"\2"}, "must be 0 or 1"),
        ([1], {"dtype": "DT_HALF", "half_val": [65536]}, "does not fit the 16 bits of FP16"),
        ([1], {"dtype": "DT_HALF", "float_val": [1]}, "go in half_val, got them in float_val"),
        ([1], {"dtype": "DT_UINT8", "int_val": [-1]}, "-1 in int_val does not fit UINT8"),
        ([2], {"dtype": "DT_STRING", "tensor_content": b"\1"}, "expected 2 lengths, got 1"),
        ([1], {"dtype": "DT_STRING", "tensor_content": b"\1ab"}, "add up to 1 bytes, but 2"),
    ],
)
def test_a_wrong_tensor_is_explained(shape, fields, text):
    tensor = TensorProto(tensor_shape={"dim": [{"size": x} for x in shape]}, **fields)
    with pytest.raises(InvalidInput, match=f"input 'x'.*{text}"):
        read(tensor.SerializeToString())


def test_a_table_takes_its_columns_or_one_matrix():
    description = takes(*(TensorSpec(name, "FP64", [-1]) for name in "ab"), table=True)
    matrix = np.float32([[1, 2], [3, 4]])

    def by_name(**arrays):
        inputs = {name: TensorProto.FromString(write(x)) for name, x in arrays.items()}
        data = PredictRequest(inputs=inputs).SerializeToString()
        return codec.decode_predict(Encoded(data, LIMIT), description, False)

    def by_position(*arrays):
        data = [
            {"tensor_shape": {"dims": x.shape}, "tensor_type": "MS_FLOAT32", "data": x.tobytes()}
            for x in arrays
        ]
        return mindspore.decode(MindSporeRequest(data=data).SerializeToString(), description)

    columns = by_name(b=matrix[:, 1], a=matrix[:, 0])
    for call in (columns, by_name(rows=matrix), by_position(matrix), by_position(*matrix.T)):
        assert {x: y.tolist() for x, y in call.request.inputs.items()} == {"a": [1, 3], "b": [2, 4]}
    description = takes(TensorSpec("rows", "FP64", [-1, 2]), table=True)
    with pytest.raises(InvalidInput, match="unknown input"):  # A map has no order to go by.
        by_name(a=matrix[:, 0], b=matrix[:, 1])


@pytest.mark.parametrize("name", ["FP32", "INT64", "FP16", "BOOL"])
def test_long_lists_of_values_take_no_python_step_for_each_and_little_memory(name):
    array, events = random_array(np.random.default_rng(0), name, [1 << 20]), []
    tracemalloc.start()
    sys.setprofile(lambda *event: events.append(None))
    try:
        data = write(array)
        came = read(data)
    finally:
        sys.setprofile(None)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert_same(came, array)
    assert len(events) < array.size / 20
    assert peak < 2 * len(data) + array.nbytes + (8 << 20)


def test_the_number_of_fields_is_limited():
    with pytest.raises(InvalidInput, match="limit of 65536 protobuf fields"):
        codec.read_address(b"\x78\x00" * 2**24)
    nested = Message.parse(delimited(1, b"\x78\x00" * 6) * 2, max_fields=10)
    with pytest.raises(InvalidInput, match="limit of 10 protobuf fields"):
        list(nested.messages(1))


def predict_case(rng):
    array = random_array(np.random.default_rng(rng.randrange(2**32)), rng.choice(NAMES))
    inputs = {"x": TensorProto.FromString(write(array, rng.random() < 0.5))}
    spec = {"name": "m", "version": {"value": 1}}
    description = Description("test", {ANY.name: ANY})

    def decode(data):
        codec.read_address(data)
        return codec.decode_predict(Encoded(data, LIMIT), description, rng.random() < 0.5)

    return PredictRequest(model_spec=spec, inputs=inputs, output_filter=["x"]), decode


def multi_inference_case(rng):
    inputs, outputs = [TensorSpec("inputs", "BYTES", [-1])], [TensorSpec("classes", "BYTES", None)]
    feature = message_class("tensorflow.Feature")(int64_list={"value": [1, 2]})
    example = {"features": {"feature": {"x": feature}}}
    request = message_class("tensorflow.serving.MultiInferenceRequest")(
        tasks=[{"model_spec": {"name": "m"}, "method_name": "tensorflow/serving/classify"}],
        input={"example_list_with_context": {"examples": [example, {}], "context": example}},
    )

    def decode(data):
        tasks = codec.Tasks(Encoded(data, LIMIT), codec.read_tasks(data)[1])
        return codec.decode_task(tasks, Description.of("test", inputs, outputs))

    return request, decode


def mindspore_case(rng):
    specs = [TensorSpec("a", "BYTES", [-1]), TensorSpec("x", "INT16", None)]
    tensor = {"tensor_shape": {"dims": [1, 2]}, "tensor_type": "MS_INT16", "data": b"1234"}
    request = MindSporeRequest(data=[tensor], images=[{"images": [b"1", b"2"]}])
    return request, lambda data: mindspore.decode(data, Description.of("test", specs, specs[1:]))


@pytest.mark.parametrize("case", [predict_case, multi_inference_case, mindspore_case])
def test_a_mutated_message_is_refused_or_read_as_protobuf_reads_it(case):
    rng, accepted = random.Random(1), 0
    for _ in range(300):
        request, decode = case(rng)
        for _ in range(20):
            data = mutated(rng, request.SerializeToString())
            try:
                call = decode(data)
                inputs = call.request.inputs
                outputs = {"classes": inputs["inputs"][:, None]} if "inputs" in inputs else inputs
                call.reply(Response(outputs, "m", 1))
            except Fault as fault:
                assert fault.origin is Origin.CALLER  # noqa: PT017
                continue
            try:
                parsed = type(request).FromString(data)
            except DecodeError:  # In a part that we do not read.
                continue
            accepted += 1
            for name, array in decode(parsed.SerializeToString()).request.inputs.items():
                if name == "inputs":  # Examples are passed on as they were written.
                    assert len(inputs[name]) == len(array)
                else:
                    assert_same(inputs[name], array)
    assert accepted > 300


@pytest.mark.heavy
@pytest.mark.parametrize("name", DATATYPES)
def test_tensors_are_read_and_written_as_by_tensorflow(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import tensorflow as tf

    def parse(data, dtype):  # With the C++ reader, which TF-Serving calls.
        tensor = tf.io.parse_tensor(data, tf.string if dtype.hasobject else tf.as_dtype(dtype))
        return np.asarray(tensor.numpy(), dtype)

    numbers, rng = np.random.default_rng(2), random.Random(2)
    for _ in range(40):
        array = random_array(numbers, name)
        if DATATYPES[name].kind == "float":  # A conversion may change the bits of a NaN.
            with np.errstate(invalid="ignore"):
                array = np.where(array == array, array, np.zeros_like(array))
        by_cpp = tf.io.serialize_tensor(tf.constant(array, tf.string if name == "BYTES" else None))
        by_python = tf.make_tensor_proto(array, tf.string if name == "BYTES" else None)
        short = TensorProto.FromString(write(array.ravel()[: rng.randrange(3)]))
        short.tensor_shape.CopyFrom(TensorProto.FromString(write(array)).tensor_shape)
        forms = [write(array), write(array, True), by_cpp.numpy(), by_python.SerializeToString()]
        for data in forms:
            assert_same(read(data), array)
            assert_same(parse(data, array.dtype), array)
        assert_same(read(data := short.SerializeToString()), parse(data, array.dtype))
        for data in [mutated(rng, form) for form in forms * 5]:
            try:
                came, _ = read(data), TensorProto.FromString(data)
                type(by_python).FromString(data)
            except (Fault, DecodeError):
                continue
            assert_same(came, parse(data, came.dtype))
