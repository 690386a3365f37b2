"""Serves models through `create_app`, so that a test sees what a caller would."""

import pytest
from fastapi.testclient import TestClient

from tensorgate import create_app, load
from tensorgate.errors import Fault


def serving(path, **settings):
    return TestClient(create_app(path, model_control_mode="none", **settings))


def predict(client, model, inputs):
    return client.post(f"/v1/models/{model}:predict", json={"inputs": inputs})


def load_error(client, model):
    (status,) = client.get(f"/v1/models/{model}").json()["model_version_status"]
    assert status["state"] == "END"
    return status["status"]["error_message"]


def fault_of(path, inputs, **options):
    """The fault that a call to the model in this folder raises."""
    with load(path) as models, pytest.raises(Fault) as raised:
        models.infer(path.name, inputs, **options)
    return raised.value
