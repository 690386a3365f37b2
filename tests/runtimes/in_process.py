"""Serves models through `create_app`, so that a test sees what a caller would."""

from fastapi.testclient import TestClient

from tensorgate import create_app


def serving(path, **settings):
    return TestClient(create_app(path, model_control_mode="none", **settings))


def predict(client, model, inputs):
    return client.post(f"/v1/models/{model}:predict", json={"inputs": inputs})


def load_error(client, model):
    (status,) = client.get(f"/v1/models/{model}").json()["model_version_status"]
    assert status["state"] == "END"
    return status["status"]["error_message"]
