"""ONNX models under Triton's rules."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorgate
from tests.runtimes.in_process import load_error
from tests.runtimes.triton.folders import floats, triton_server

onnxruntime = pytest.importorskip("onnxruntime")
onnx = pytest.importorskip("onnx")
helper = onnx.helper

BACKEND = 'backend: "onnxruntime" '


def tensors(dims, more="", output="y"):
    fields = f"data_type: TYPE_FP32 dims: {dims} {more}"
    return f' input {{ name: "x" {fields} }} output {{ name: "{output}" {fields} }}'


def parameter(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'


def write_graph(repository, name, shape, config=None, file="model.onnx"):
    """y is -x, and z is x."""
    x, y, z = (helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, shape) for x in "xyz")
    nodes = [helper.make_node("Neg", ["x"], ["y"]), helper.make_node("Identity", ["x"], ["z"])]
    graph = helper.make_graph(nodes, name, [x], [y, z])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    path = repository / name / "1" / file
    path.parent.mkdir(parents=True)
    onnx.save(model, path, format="protobuf")
    if config is not None:
        (repository / name / "config.pbtxt").write_text(config)


def write_weighted_graph(repository):
    """y is x * k, and k has a default."""
    x, k, y = (helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, [2]) for x in "xky")
    default = helper.make_tensor("k", onnx.TensorProto.FLOAT, [2], [2, 2])
    graph = helper.make_graph([helper.make_node("Mul", "xk", "y")], "g", [x, k], [y], [default])
    optional = ' input { name: "k" data_type: TYPE_FP32 dims: 2 optional: true }'
    write_graph(repository, "weighted", [2], BACKEND + tensors(2) + optional)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    onnx.save(model, repository / "weighted/1/model.onnx")


ROWS = ["n", 2]
WAITS_FOR_THREE = "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 30000000 }"
BROKEN = {
    "dims": (ROWS, "max_batch_size: 2" + tensors(3), "[-1, 3] by this config, but FP32 [-1, 2]"),
    "batch": (ROWS, "max_batch_size: 2" + tensors([-1, 2]), "max_batch_size is 2, which puts"),
    "no_batch": (ROWS, tensors(2), "max_batch_size is 0, so dims must list"),
    "type": ([2], tensors(2).replace("FP32", "FP64"), "is TYPE_FP64"),
    "name": ([2], tensors(2, output="w"), "unknown output 'w'"),
    "short": ([2], tensors(2).replace('"x"', '"w"'), "also needs the input 'x'"),
    "unbatchable": ([2], "max_batch_size: 2", "not every tensor's first size is open"),
    "threads": ([2], parameter("intra_op_thread_count", "many"), "must be a whole number"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("triton-onnx") / "models"
    write_graph(models, "bare", ROWS)
    write_graph(models, "fixed", [2])
    write_graph(models, "vector", ["n"])
    write_graph(models, "folder", [2], file="model.onnx/model.onnx")
    write_graph(models, "full", ROWS, 'platform: "onnxruntime_onnx"' + tensors([-1, 2]))
    hides_z = 'max_batch_size: 8 output { name: "y" data_type: TYPE_FP32 dims: 2 }'
    write_graph(models, "partial", ["n", "m"], hides_z)
    write_graph(models, "scalar", [], BACKEND + tensors(1))
    square = "max_batch_size: 2" + tensors(4, "reshape { shape: [2, 2] }")
    write_graph(models, "reshaped", ["n", 2, 2], BACKEND + square)
    write_graph(models, "merged", ROWS, BACKEND + WAITS_FOR_THREE + tensors(2))
    write_graph(models, "named", [2], BACKEND + 'default_model_filename: "g.bin"', "g.bin")
    write_weighted_graph(models)
    write_graph(
        models, "open", [2], tensors(2).replace("dims: 2  }", "dims: -1 }").replace("-1", "2", 1)
    )
    for name, (shape, config, _) in BROKEN.items():
        write_graph(models, name, shape, BACKEND + config)
    with triton_server(models, "--exit-on-error=false") as server:
        yield server


@pytest.mark.parametrize(
    ("name", "max_batch_size", "dims", "outputs", "shape"),
    [
        ("bare", 4, [2], "yz", [1, 2]),
        ("open", 0, [2], "y", [2]),
        ("fixed", 0, [2], "yz", [2]),
        ("folder", 0, [2], "yz", [2]),
        ("named", 0, [2], "yz", [2]),
        ("vector", 4, [1], "yz", [2, 1]),
        ("full", 0, [-1, 2], "y", [1, 2]),
        ("partial", 8, [-1], "y", [1, 2]),
    ],
)
def test_the_graph_completes_the_config(server, name, max_batch_size, dims, outputs, shape):
    config = server.http.get(f"/v2/models/{name}/config").json()
    assert (config["platform"], config["backend"]) == ("onnxruntime_onnx", "onnxruntime")
    assert (config["max_batch_size"], config["input"][0]["dims"]) == (max_batch_size, dims)
    assert ("dynamic_batching" in config) == bool(max_batch_size)
    answer = server.infer(name, inputs=[floats([1, 2], shape)]).json()["outputs"]
    assert [x["name"] for x in answer] == list(outputs)
    assert answer[0] == floats([-1, -2], shape, "y")


@pytest.mark.parametrize(
    ("name", "data", "shape"), [("scalar", [3], [1]), ("reshaped", [1, 2, 3, 4], [1, 4])]
)
def test_clients_see_dims_and_the_graph_its_own_shape(server, name, data, shape):
    reply = server.infer(name, inputs=[floats(data, shape)])
    assert reply.json()["outputs"] == [floats([-x for x in data], shape, "y")]


def test_batches_are_merged(server):
    def call(rows):
        return server.predict("merged", instances=rows).json()["predictions"]

    with ThreadPoolExecutor(2) as pool:
        answers = list(pool.map(call, [[[1, 2]], [[3, 4], [5, 6]]]))
    assert answers == [[[-1, -2]], [[-3, -4], [-5, -6]]]
    (row,) = server.http.get("/v2/models/merged/stats").json()["model_stats"]
    assert (row["inference_count"], row["execution_count"]) == (3, 1)
    assert [x["batch_size"] for x in row["batch_stats"]] == [3]
    assert server.predict("merged", instances=[[0, 0]] * 4).status_code == 400


def test_an_initializer_may_be_an_optional_input(server):
    assert server.predict("weighted", inputs={"x": [1, 2]}).json() == {"outputs": [2, 4]}
    reply = server.predict("weighted", inputs={"x": [1, 2], "k": [3, 5]})
    assert reply.json() == {"outputs": [3, 10]}


@pytest.mark.parametrize("name", BROKEN)
def test_a_config_that_disagrees_with_the_graph_fails(server, name):
    error = load_error(server.http, name)
    assert f"{name}/config.pbtxt" in error
    assert BROKEN[name][2] in error


def test_parameters_reach_the_session(repository, monkeypatch):
    given = {"intra_op_thread_count": 3, "inter_op_thread_count": 2, "execution_mode": 1}
    config = BACKEND + "optimization { graph { level: -1 } }" + parameter("enable_mem_arena", "off")
    write_graph(repository, "m", [2], config + "".join(map(parameter, given, given.values())))
    opened, open_session = [], onnxruntime.InferenceSession

    def spy(file, options, providers, **more):
        opened.append(options)
        return open_session(file, options, providers, **more)

    monkeypatch.setattr(onnxruntime, "InferenceSession", spy)
    tensorgate.load(repository).close()
    (options,) = opened
    assert (options.intra_op_num_threads, options.inter_op_num_threads) == (3, 2)
    assert options.execution_mode == onnxruntime.ExecutionMode.ORT_PARALLEL
    assert options.graph_optimization_level == onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    assert not options.enable_cpu_mem_arena
