"""A manifest in a store counts as it does on disk."""

import pytest

import tensorgate
from tensorgate.errors import ConfigError
from tests.storage.models import adder, answer, status, wait_for_answer

pytestmark = pytest.mark.heavy

CUSTOM = "flavors:\n  python_function:\n    loader_module: mine\n"


@pytest.mark.parametrize("path", ["m/data", "m/data/model.onnx"])
def test_a_manifest_above_the_file_is_found(store, path):
    store.put({"m/MLmodel": CUSTOM, "m/data/model.onnx": adder(1)})
    with pytest.raises(ConfigError, match="s3://models/m/MLmodel asks for the loader module"):
        tensorgate.load(f"s3://models/{path}")
    assert store.downloads == ["m/MLmodel"]


def test_credentials_need_not_reach_the_folder_above(store, start):
    store.put({"m/1/model.onnx": adder(1)})
    store.allowed_prefix = "m/1"
    assert answer(start("s3://models/m/1")) == 1


def test_removing_the_manifest_loads_the_file(store, start):
    store.put({"m/model-settings.json": '{"implementation": "a.B"}', "m/1/model.onnx": adder(1)})
    client = start(exit_on_error=False)
    assert "asks for the class 'a.B'" in status(client, 1)
    store.files = {"m/1/model.onnx": adder(1)}
    wait_for_answer(client, 1)
