"""Images and models for the tests of image inputs."""

import base64
import io

import numpy as np
from PIL import Image

from tests.support import write_model

ECHO = """
class Echo(Model):
    inputs = [TensorSpec("x", {datatype!r}, {shape})]
    outputs = [TensorSpec("y", {datatype!r}, {shape})]

    def predict(self, inputs):
        assert inputs["x"].flags.c_contiguous and inputs["x"].flags.writeable
        return {{"y": inputs["x"]}}
"""


def write_echo(repository, name, options="", datatype="UINT8", shape=(-1, -1, -1, 3), top=""):
    source = ECHO.format(datatype=datatype, shape=shape)
    return write_model(repository, name, source, config=f"{top}\n[images.x]\n{options}")


def noise(height, width, channels=3, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, channels), np.uint8)


def encode(image, format="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def send(client, model, *files):
    instances = [{"b64": base64.b64encode(file).decode()} for file in files]
    return client.post(f"/v1/models/{model}:predict", json={"instances": instances})


def answer(client, model, *files):
    reply = send(client, model, *files)
    assert reply.status_code == 200, reply.text
    return np.array(reply.json()["predictions"])


def refusal(client, model, *files):
    reply = send(client, model, *files)
    assert reply.status_code == 400, reply.text[:200]
    return reply.json()["error"]
