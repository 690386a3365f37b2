"""Codec work leaves the event loop turns for others, counted on a clock that the work advances."""

import asyncio
import itertools
import threading
import weakref

import numpy as np
import pytest

from tensorgate.api import codec_scheduler
from tensorgate.api.codec_scheduler import SMALL_WORK, CodecScheduler

MEDIUM = 1 << 20


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(codec_scheduler, "monotonic", lambda: now[0])
    return now


def run_side_by_side(clock, jobs):
    """For each job of a size and a cost in seconds: its index, and the loop's turn when it ran."""
    scheduler, ran, turn = CodecScheduler(), [], 0

    def work(index, seconds):
        clock[0] += seconds
        ran.append((index, turn))
        if index % 2:
            raise ValueError("a refusal costs time too")

    async def main():
        nonlocal turn
        calls = (scheduler.run(size, work, index, cost) for index, (size, cost) in enumerate(jobs))
        done = asyncio.gather(*calls, return_exceptions=True)
        while not done.done():
            await asyncio.sleep(0)
            turn += 1

    asyncio.run(main())
    return ran


def test_slow_jobs_run_in_order_with_free_turns_between_them(clock):
    indices, turns = zip(*run_side_by_side(clock, [(MEDIUM, 0.5)] * 6), strict=True)
    assert indices == tuple(range(6))
    assert min(later - earlier for earlier, later in itertools.pairwise(turns)) >= 50


def test_quick_jobs_do_not_wait(clock):
    assert {turn for _, turn in run_side_by_side(clock, [(MEDIUM, 0.001)] * 50)} == {0}


def test_a_small_job_passes_the_line(clock):
    ran = run_side_by_side(clock, [(MEDIUM, 0.5), (MEDIUM, 0.5), (SMALL_WORK, 0)])
    assert [index for index, _ in ran] == [0, 2, 1]


def test_plain_calls_count_against_the_same_share(clock):
    scheduler = CodecScheduler()
    assert scheduler.may_run_now(MEDIUM)
    clock[0] += 0.5
    scheduler.count(started_at=0)
    assert not scheduler.may_run_now(MEDIUM)
    asyncio.run(scheduler.run(MEDIUM, int))
    assert scheduler.may_run_now(MEDIUM)


def test_large_work_leaves_the_event_loop():
    scheduler = CodecScheduler()
    assert not scheduler.may_run_now(8 * MEDIUM)
    assert asyncio.run(scheduler.run(8 * MEDIUM, threading.get_ident)) != threading.get_ident()


def test_large_work_that_is_given_up_frees_its_body_at_once():
    scheduler, may_end = CodecScheduler(), threading.Event()

    async def main():
        first = asyncio.create_task(scheduler.run(8 * MEDIUM, may_end.wait))
        body = np.zeros(1)
        second = asyncio.create_task(scheduler.run(8 * MEDIUM, len, body))
        held = weakref.ref(body)
        await asyncio.sleep(0)
        second.cancel()
        await asyncio.wait([second])
        del body, second
        await asyncio.sleep(0)
        is_held = held() is not None
        may_end.set()
        await first
        return is_held

    assert not asyncio.run(main())
