"""A model's own readiness check that does not answer."""

import asyncio

from tensorgate.engine.instances import readiness


def test_a_check_that_hangs_means_not_ready_until_it_answers(monkeypatch):
    monkeypatch.setattr(readiness, "_TIMEOUT_S", 0.001)

    async def probe():
        state = readiness.Readiness()
        state.report(True)
        await state.check()
        assert not state.is_ready
        state.report(True)
        assert state.is_ready
        state.close()
        state.report(True)
        assert not await state.wait_until_asked()

    asyncio.run(probe())
