"""The response cache's storage: its bound, its order and its time limit."""

import os
import tracemalloc

import numpy as np

from tensorgate.engine import answers
from tensorgate.engine.answers import StoredAnswers


def answer(size):
    return {"y": np.zeros(size, np.uint8)}


def test_the_answer_used_longest_ago_goes_first():
    stored = StoredAnswers(35_000, None)
    for key in (b"a", b"b", b"c"):
        stored.put(key, answer(10_000))
    assert stored.get(b"a")
    stored.put(b"d", answer(10_000))
    assert [key for key in (b"a", b"b", b"c", b"d") if stored.get(key)] == [b"a", b"c", b"d"]
    assert 30_000 < stored.size <= 35_000


def test_an_answer_that_cannot_fit_removes_no_other():
    stored = StoredAnswers(10_000, None)
    stored.put(b"small", answer(1))
    stored.put(b"numbers", answer(10_000))
    stored.put(b"text", {"y": np.array([b"x" * 10_000], object)})
    assert [key for key in (b"small", b"numbers", b"text") if stored.get(key)] == [b"small"]


def test_the_size_covers_the_memory_of_many_small_answers():
    stored = StoredAnswers(1 << 20, None)
    tracemalloc.start()
    try:
        for _ in range(5000):
            stored.put(os.urandom(32), answer(1))
        used, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert stored.size / 2 < used <= stored.size <= 1 << 20


def test_a_hit_does_not_extend_an_answers_life(monkeypatch):
    stored = StoredAnswers(10_000, 5)
    monkeypatch.setattr(answers, "monotonic", lambda: 100)
    stored.put(b"a", answer(1))
    monkeypatch.setattr(answers, "monotonic", lambda: 104)
    assert stored.get(b"a")
    monkeypatch.setattr(answers, "monotonic", lambda: 105)
    assert (stored.get(b"a"), stored.size) == (None, 0)
