import math
from concurrent.futures import Future
from time import monotonic

from hypothesis import given
from hypothesis import strategies as st

from tensorgate.engine.queue import Job, JobQueue


def job(rows=1, key="k", timeout_s=1000, age_s=0):
    queued_at = monotonic() - age_s
    return Job(None, Future(), queued_at + timeout_s, queued_at, rows, key)


def queue_of(*jobs, delay_s=0):
    queue = JobQueue(4, delay_s)
    for each in jobs:
        queue.put(each)
    return queue


def ignore():
    pass


def test_a_lone_job_is_taken_at_once():
    assert queue_of(only := job()).take(ignore) == [only]


def test_expired_and_abandoned_jobs_are_skipped_wherever_they_stand():
    jobs = [job(timeout_s=0), job(), job(), job(timeout_s=0), job(), job()]
    jobs[1].future.cancel()
    jobs[4].future.cancel()
    assert queue_of(*jobs).take(ignore) == [jobs[2], jobs[5]]


def test_a_delay_ends_when_it_is_over_or_the_batch_is_full_or_the_queue_closes():
    assert 0 < queue_of(job(), delay_s=100).take(ignore) <= 100
    assert len(queue_of(job(age_s=101), job(), delay_s=100).take(ignore)) == 2
    assert len(queue_of(job(2), job(2), delay_s=100).take(ignore)) == 2
    closed = queue_of(job(), delay_s=100)
    closed.close()
    assert len(closed.take(ignore)) == 1
    assert closed.take(ignore) is None


def test_a_delay_leaves_every_waiting_job_half_of_its_time():
    for key in ("k", "other"):
        assert queue_of(job(), job(key=key, timeout_s=60), delay_s=100).take(ignore) <= 30


def test_a_wake_up_passes_on_when_its_instance_leaves():
    woken, queue = [], queue_of()
    first, second = (lambda: woken.append("first")), (lambda: woken.append("second"))
    assert [queue.take(first), queue.take(second)] == [math.inf, math.inf]
    queue.put(job())
    queue.announce()
    queue.leave(second)
    assert woken == ["second", "first"]


def test_jobs_that_are_put_back_go_first():
    queue = queue_of(first := job(key=None), job(key=None))
    queue.put_back(queue.take(ignore))
    assert queue.take(ignore) == [first]


@given(st.lists(st.tuples(st.integers(1, 3), st.sampled_from(["a", "b", None]))))
def test_every_job_runs_once_oldest_first_among_its_like(shapes):
    waiting = [job(rows, key) for rows, key in shapes]
    queue = queue_of(*waiting)
    queue.close()
    while batch := queue.take(ignore):
        assert batch[0] is waiting[0]
        assert sum(each.rows for each in batch) <= 4
        assert {each.merge_key for each in batch} == {batch[0].merge_key}
        assert batch[0].merge_key or len(batch) == 1
        for each in batch:
            waiting.remove(each)
    assert not waiting
