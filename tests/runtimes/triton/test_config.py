"""What a config.pbtxt says, and what comes of it."""

import json

import numpy as np
import pytest

import tensorgate
from tensorgate.config.model_toml import Latest
from tensorgate.repository.scan import read_model
from tensorgate.runtimes.triton.config import placements_of
from tests.runtimes.triton.folders import DOUBLE, PYTHON, X_TO_Y, write_python

INPUT = 'input { name: "x" data_type: TYPE_FP32 dims: 2 }'
CONTROL = 'sequence_batching { control_input { name: "c"\ncontrol { %s } } }'


@pytest.fixture
def read(repository):
    folder = write_python(repository, "m")

    def read(text):
        (folder / "config.pbtxt").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_model("m", folder)

    return read


def load_failure(folder):
    with pytest.raises(ValueError, match=folder.name) as failure:
        tensorgate.load(folder)
    return str(failure.value)


@pytest.mark.parametrize(
    ("text", "place", "words"),
    [
        ("\n  max_bach_size: 1", "2:3", "max_batch_size"),
        ('max_batch_size: "8"', "1:17", "a whole number"),
        ("max_batch_size: -1", "1:1", "0 or more"),
        ("input {\n data_type: FP32 }", "2:13", "TYPE_FP32"),
        ("input { data_type: TYPE_FP32 }", "1:7", "a name of its own"),
        (f"{INPUT}\n{INPUT}", "2:9", "a name of its own"),
        ('\ninput { name: "x" }', "2:7", "needs a data_type"),
        ('input { name: "x" data_type: TYPE_BOOL\ndims: -2 }', "2:1", "-1 for any"),
        (
            'input { name: "x" data_type: TYPE_BOOL dims: 4\nreshape { shape: [3] } }',
            "2:1",
            "elements",
        ),
        ("dynamic_batching {}\nsequence_batching {}", "2:1", "choose one"),
        ("version_policy { all {} latest {} }", "1:1", "choose one"),
        ("dynamic_batching {\npriority_levels: 2 }", "2:1", "default_priority_level"),
        ("instance_group {\ncount: 999 }", "2:1", "256"),
        ('platform: "ensemble"', "1:1", "go together"),
        (CONTROL % "kind: CONTROL_SEQUENCE_END", "2:11", "two values"),
        (CONTROL % "kind: CONTROL_SEQUENCE_END fp32_false_true: 1", "2:11", "two values"),
        (CONTROL % "kind: CONTROL_SEQUENCE_CORRID", "2:9", "data_type"),
        ('\nbackend: "vllm"', "2:1", "'vllm' backend is not supported"),
        ('platform: "tensorrt_plan"', "1:1", "'tensorrt_plan' platform is not supported"),
        ('backend: "pytorch"\nplatform: "torch_aoti"', "2:1", "as TorchScript"),
        ("batch_input { kind: BATCH_ELEMENT_COUNT }", "1:1", "answers depend on it"),
        ('model_repository_agents { agents { name: "a" } }', "1:1", "answers depend on it"),
        ('sequence_batching {\nstate { input_name: "s" } }', "2:1", "answers depend on it"),
        ('input { name: "x"\nis_shape_tensor: true }', "2:1", "answers depend on it"),
    ],
)
def test_an_error_gives_its_place(read, repository, text, place, words):
    problem = read(text).problem
    assert problem.startswith(f"{repository}/m/config.pbtxt:{place}: ")
    assert words in problem


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("optimization { cuda { graphs: true } }", "cuda has no effect"),
        ("dynamic_batching { preferred_batch_size: [2, 4] }", "preferred_batch_size has no"),
        ("instance_group [{}, { passive: true }]", "passive has no effect"),
        ('name: "other"', "served as 'm'"),
        ("instance_group { kind: KIND_GPU }", "no GPU"),
    ],
)
def test_a_field_with_no_effect_gets_a_warning(read, monkeypatch, text, words):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (warning,) = read(PYTHON + text).specs[0].manifest.warnings
    assert "config.pbtxt:2:" in warning
    assert words in warning


def test_defaults_spelled_out_get_no_warning(read):
    text = 'name: "m" response_cache { enable: false }' + INPUT[:-1] + "is_shape_tensor: false }"
    assert read(text).specs[0].manifest.warnings == ()


def test_instance_groups_add_up(read):
    (spec,) = read(
        'instance_group [{ count: 2 kind: KIND_CPU }, { name: "b" kind: KIND_MODEL }]'
    ).specs
    assert (spec.config.instances, spec.config.execution) == (3, "process")
    assert placements_of(spec.manifest.config) == [
        ("m_0_0", "CPU", 0),
        ("m_0_1", "CPU", 0),
        ("b_0", "MODEL", 0),
    ]


@pytest.mark.parametrize(
    ("policy", "versions"),
    [
        ("", Latest(latest=1)),
        ("latest { num_versions: 2 }", Latest(latest=2)),
        ("all {}", "all"),
        ("specific { versions: [1, 3] }", [1, 3]),
    ],
)
def test_version_policies(read, policy, versions):
    assert read(f"version_policy {{ {policy} }}").policy == versions


def test_model_toml_overrides(read, repository):
    (repository / "m/model.toml").write_text('execution = "thread"')
    (spec,) = read("dynamic_batching { default_queue_policy { max_queue_size: 7 } }").specs
    assert (spec.config.execution, spec.config.max_queue_size) == ("thread", 7)


def test_as_windows_saves_it(read):
    text = "# café\n" + PYTHON + X_TO_Y
    plain = read(text).specs[0].manifest.config
    assert read(text.replace("\n", "\r\n").encode("utf-8-sig")).specs[0].manifest.config == plain
    assert "save it as UTF-8" in read(text.encode("utf-16")).problem


def test_a_change_to_a_shared_file_is_a_change_to_the_version(read, repository):
    folder = repository / "m"
    before = read_model("m", folder).specs
    assert read_model("m", folder).specs == before
    (folder / "labels.txt").write_text("cat")
    assert read_model("m", folder).specs != before


def test_default_model_filename(repository):
    config = X_TO_Y + 'default_model_filename: "double.py"'
    folder = write_python(repository, "named", config=config, file="double.py")
    with tensorgate.load(folder) as models:
        assert models.infer("named", {"x": np.float32([2])})["y"].tolist() == [4]
    (folder / "1/double.py").rename(folder / "1/model.py")
    assert "has no double.py; it holds 'model.py'" in load_failure(folder)


def test_a_missing_labels_file_fails_the_load(repository):
    config = 'output { name: "y" data_type: TYPE_FP32 dims: 1 label_filename: "gone.txt" }'
    assert "gone.txt" in load_failure(write_python(repository, "labelled", config=config))


SEEN = """
class TritonPythonModel:
    seen = []

    def execute(self, requests):
        self.seen += [read(request, "x").tolist() for request in requests]
        return [report(seen=self.seen) for request in requests]
"""


def warmed(repository, *warmups, data_type="TYPE_INT32", source=SEEN):
    tensor = f"data_type: {data_type} dims: 2"
    config = f"""
        max_batch_size: 4
        input {{ name: "x" {tensor} }}
        output {{ name: "y" data_type: TYPE_STRING dims: 1 }}
    """
    for fields, data in warmups:
        inputs = f'inputs {{ key: "x" value {{ {tensor} {data} }} }}'
        config += f'model_warmup {{ name: "w" {fields} {inputs} }}'
    folder = write_python(repository, "warmed", source, config)
    (folder / "warmup").mkdir()
    return folder


def test_warm_up(repository):
    folder = warmed(
        repository,
        ("batch_size: 1 count: 2", "zero_data: true"),
        ("batch_size: 2", 'input_data_file: "raw"'),
        ("batch_size: 3", "random_data: true"),
    )
    (folder / "warmup/raw").write_bytes(np.int32([7, 8, 9]).tobytes())
    with tensorgate.load(folder) as models:
        (text,) = models.infer("warmed", {"x": np.int32([[1, 2]])})["y"]
    *fixed, random, call = json.loads(text)["seen"]
    assert fixed == [[[0, 0]], [[0, 0]], [[7, 8], [7, 8]]]
    assert (np.shape(random), call) == ((3, 2), [[1, 2]])


def test_warm_up_with_strings_and_its_failure(repository):
    source = DOUBLE.replace('respond(y=read(request, "x") * 2)', 'int(str(read(request, "x")))')
    folder = warmed(
        repository, ("", 'input_data_file: "raw"'), data_type="TYPE_STRING", source=source
    )
    assert "warmup/raw" in load_failure(folder)
    (folder / "warmup/raw").write_bytes(b"\1\0\0\0a")
    assert "model_warmup 'w': input 'x'" in load_failure(folder)
    (folder / "warmup/raw").write_bytes(b"\1\0\0\0a\2\0\0\0bc")
    assert "[[b'a' b'bc']]" in load_failure(folder)


def test_a_warm_up_input_needs_a_type(repository):
    config = X_TO_Y + 'model_warmup { inputs { key: "x" value { dims: 1 zero_data: true } } }'
    assert "'x' needs a data_type" in load_failure(write_python(repository, "cold", config=config))


COMPLETES = """
class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.add_input(dict(name="x", data_type="TYPE_FP32", dims=[2]))
        config.add_output(dict(name="y", data_type="TYPE_STRING", dims=[1]))
        config.set_max_batch_size(4)
        config.set_dynamic_batching()
        return config

    def initialize(self, args):
        self.config = json.loads(args["model_config"])

    def execute(self, requests):
        return [report(**self.config) for request in requests]
"""


@pytest.mark.parametrize("file", [None, "", INPUT, "max_batch_size: 2"])
def test_auto_complete_config(repository, file):
    with tensorgate.load(write_python(repository, "auto", COMPLETES, file)) as models:
        config = json.loads(models.infer("auto", {"x": np.float32([[1, 2]])})["y"][0])
        with pytest.raises(tensorgate.InvalidInput):
            models.infer("auto", {"x": np.zeros((5, 2), np.float32)})
    assert (config["backend"], config["max_batch_size"]) == ("python", 4)
    assert [(x["data_type"], x["dims"]) for x in config["input"]] == [("TYPE_FP32", [2])]
    assert config["dynamic_batching"]["max_queue_delay_microseconds"] == 0
    assert config["dynamic_batching"]["preferred_batch_size"] == [4]


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (INPUT.replace("FP32", "FP64"), "has data_type TYPE_FP64"),
        (INPUT.replace("dims: 2", "dims: 3"), "has dims [3]"),
        ("max_batch_size: 8", "cannot be lowered"),
        ("sequence_batching {}", "cannot have dynamic_batching"),
    ],
)
def test_a_config_that_cannot_be_completed(repository, file, words):
    assert words in load_failure(write_python(repository, "auto", COMPLETES, file))
