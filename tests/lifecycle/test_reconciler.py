"""The reconciler and the controller, with a fleet that loads nothing."""

import asyncio
import threading
from pathlib import Path

from tensorgate.config.model_toml import ModelConfig
from tensorgate.config.settings import Settings
from tensorgate.contract import Description
from tensorgate.errors import LoadFailure, Reason
from tensorgate.lifecycle import controller, reconciler
from tensorgate.lifecycle.reconciler import Reconciler
from tensorgate.lifecycle.view import ModelView
from tensorgate.repository.catalog import ListedModel
from tensorgate.repository.wanted import VersionSpec, Wanted


class FakeFleet:
    def __init__(self, *failures):
        self.views, self.failures = {}, list(failures)

    async def load(self, load_id, spec):
        if self.failures:
            raise self.failures.pop(0)
        return Description("python", {}, device="cuda:1")

    def publish(self, name, view):
        self.views[name] = view
        if view == ModelView():
            del self.views[name]

    async def unload(self, load_id):
        pass

    async def settle(self, ready):
        pass


def wanted(name):
    return Wanted((VersionSpec(name, 1, Path(name), "", ModelConfig()),))


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.001)


def test_only_the_last_unloaded_models_are_remembered():
    async def run():
        subject = Reconciler(fleet := FakeFleet(LoadFailure("broken")))
        for name in ["failed", "back", *map(str, range(40))]:
            subject.want(name, wanted(name))
            await subject.settled(name)
            subject.want(name, Wanted())
            await subject.settled(name, unloaded=True)
            if name == "0":
                subject.want("back", wanted("back"))
        assert set(fleet.views) == set(subject._models) == {"back", *map(str, range(8, 40))}
        assert list(subject.served()) == ["back"]

    asyncio.run(run())


def test_a_load_that_lacked_resources_is_tried_until_it_works(monkeypatch, caplog):
    monkeypatch.setattr(reconciler, "_LONGEST_BACKOFF_S", 0)
    caplog.set_level("INFO")

    async def run():
        shortage = LoadFailure("no descriptors", reason=Reason.OUT_OF_RESOURCES)
        subject = Reconciler(FakeFleet(*[shortage] * 3))
        subject.want("m", wanted("m"))
        await asyncio.wait_for(until(subject.served), 30)
        assert subject.failures() == []

    asyncio.run(run())
    failed, loaded = caplog.messages
    assert failed == "could not load 'm' version 1: no descriptors"
    assert loaded.endswith(" s on cuda:1")


def test_polling_goes_on_after_a_scan_that_stalls(monkeypatch, caplog):
    monkeypatch.setattr(controller, "_SHORTEST_SCAN_TIMEOUT_S", 0.01)
    release = threading.Event()

    class Source:
        scans = 0

        def list_models(self, is_poll):
            self.scans += 1
            if self.scans == 2:
                release.wait()
            return {"m": ListedModel(lambda: wanted("m"))} if self.scans > 2 else {}

    async def run():
        subject = controller.Controller(Settings(poll_interval_s=0.001), Source(), FakeFleet())
        await subject.start()
        await asyncio.wait_for(until(subject.reconciler.served), 30)
        await subject.close()

    asyncio.run(run())
    release.set()
    assert "a scan did not end within" in caplog.text
