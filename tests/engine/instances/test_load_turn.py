"""Within one process, models load one at a time."""

import asyncio
import sys

import pytest

import tensorgate
from tensorgate.engine.instances import load_turn
from tensorgate.engine.instances.load_turn import LoadTurn
from tests.runtimes.in_process import load_error, predict, serving
from tests.support import write_model

COUNTS = """
import asyncio, sys

sys.loading.append(1)
sys.most_loading.append(len(sys.loading))

class Counts(Model):
    inputs = outputs = [TensorSpec("x", "INT64", [-1])]

    {0}def load(self):
        {1}(0.02)

    def predict(self, inputs):
        sys.loading.pop()
        return inputs
"""
ECHO = """
class Echo(Model):
    inputs = outputs = [TensorSpec("x", "INT64", [-1])]

    def predict(self, inputs, context):
        return {}
"""
WARMUP = "\n[[warmup]]\ninputs = { x = [1] }"


def test_no_load_begins_before_another_has_warmed_up(repository, monkeypatch):
    monkeypatch.setattr(sys, "loading", [], raising=False)
    monkeypatch.setattr(sys, "most_loading", [], raising=False)
    for execution in ("thread", "inline"):
        config = f"execution = {execution!r}\ninstances = {1 + (execution == 'thread')}{WARMUP}"
        for words in (("", "time.sleep"), ("async ", "await asyncio.sleep")):
            name = execution + words[0].strip()
            write_model(repository, name, COUNTS.format(*words), config=config)
    with serving(repository):
        assert sys.most_loading == [1] * 6


def test_a_warm_up_may_call_a_model_that_waits_for_its_turn(repository):
    for name in ("a", "z"):
        write_model(repository, name, ECHO.format("context.infer('m', inputs)"), config=WARMUP)
    write_model(repository, "m", ECHO.format("inputs"))
    with serving(repository) as client:
        assert predict(client, "a", [3]).json() == {"outputs": [3]}


@pytest.mark.parametrize("execution", ["thread", "inline"])
def test_a_model_may_load_others_as_it_loads(repository, tmp_path, execution):
    inner = write_model(tmp_path, "inner", ECHO.format("inputs")).parent
    source = f"import tensorgate\ntensorgate.load({str(inner)!r}).close()" + ECHO.format("inputs")
    write_model(repository, "m", source, config=f"execution = {execution!r}")
    with tensorgate.load(repository) as models:
        assert models.infer("m", {"x": [1]})["x"].tolist() == [1]


def test_a_load_that_hangs_uses_up_only_its_own_time(repository, tmp_path):
    (hold := tmp_path / "hold").touch()
    hangs = f"while Path({str(hold)!r}).exists(): time.sleep(0.01)"
    for name, source in (("a", hangs), ("m", ECHO.format("inputs")), ("z", hangs)):
        write_model(repository, name, source)
    try:
        with serving(repository, load_timeout_s=1, exit_on_error=False) as client:
            assert predict(client, "m", [3]).json() == {"outputs": [3]}
            assert "still loading after 1 s" in load_error(client, "a")
    finally:
        hold.unlink()


@pytest.mark.parametrize(("timeout_s", "hung_s"), [(10, 100), (86_400, 700)])
def test_a_turn_that_nobody_ends_is_taken_once_its_time_is_up(monkeypatch, timeout_s, hung_s):
    now = [1.0]
    monkeypatch.setattr(load_turn, "monotonic", lambda: now[0])

    async def scenario():
        first, second = LoadTurn(timeout_s, True), LoadTurn(5, True)
        await first.take()
        waiting = asyncio.create_task(second.take())
        now[0] += hung_s
        await waiting
        assert (first.has_ended, second.left_s) == (True, 5)
        second.end()

    asyncio.run(scenario())
