"""On-demand mode from a bucket."""

import pytest

from tests.storage.models import answer, version, wait_for_answer
from tests.support import eventually

pytestmark = pytest.mark.heavy


def test_only_the_models_in_use_are_downloaded_and_kept(store, start, cache):
    for number in range(40):
        store.put(version(f"m{number}/1", number) | {f"m{number}/model.toml": "versions = [1]"})
    store.put(version("m7/2", 99))
    client = start(
        model_control_mode="on-demand", max_loaded_models=1, cache_size=0, poll_interval_s=3600
    )
    listings = store.listings
    assert store.downloads == []
    assert [answer(client, name) for name in ("m7", "m8")] == [7, 8]
    assert "unknown model" in answer(client, "m40")
    assert {key.partition("/")[0] for key in store.downloads} == {"m7", "m8"}
    assert store.listings == listings
    weights = (file.read_text() for file in cache.rglob("weights"))
    assert set(filter(None, weights)) == {"8"}


def test_changes_in_the_bucket_are_followed(store, start):
    store.put(version("a/1", 1) | version("b/1", 2))
    client = start(model_control_mode="on-demand")
    assert answer(client, "a") == 1
    store.put(version("a/2", 3) | version("c/1", 4))
    wait_for_answer(client, 3, "a")
    wait_for_answer(client, 4, "c")
    store.is_down = True
    assert "s3://models" in answer(client, "b")
    assert answer(client, "a") == 3
    store.is_down = False
    eventually(lambda: answer(client, "b") == 2)
