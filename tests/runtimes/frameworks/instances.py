"""Ways to see where a model runs."""

from types import SimpleNamespace

from tensorgate.config.model_toml import ModelConfig
from tensorgate.runtimes.format import Manifest
from tests.runtimes.in_process import serving


def device_of(folder):
    """The device that a server reports for the model in this folder."""
    with serving(folder) as client:
        reply = client.get("/ui/api/model", params={"name": folder.name})
        assert reply.status_code == 200, reply.text
        return reply.json()["device"]


def source(file, instance=0, manifest=None, **config):
    """What a runtime is given, for tests that need no server."""
    return SimpleNamespace(
        file=file,
        model_folder=file.parent,
        config=ModelConfig(**config),
        manifest=manifest or Manifest(),
        instance=instance,
        threads=1,
        refuses_pickles=False,
    )
