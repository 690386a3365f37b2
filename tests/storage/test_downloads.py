"""What is fetched and when, and what happens when the store or the disk lets us down."""

import logging
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient

import tensorgate
from tensorgate.config.settings import read_settings
from tensorgate.lifecycle import reconciler
from tensorgate.repository.scan import Repository
from tensorgate.storage import progress
from tests.storage.models import READER, adder, answer, status, version, wait_for_answer
from tests.support import eventually

pytestmark = pytest.mark.heavy

MIB = 1 << 20


def weights(store):
    return [key.removesuffix("/weights") for key in store.downloads if key.endswith("/weights")]


def cached(cache):
    """The weights that are in the shared part of the cache."""
    files = [file for file in (cache / "files").iterdir() if file.suffix != ".lock"]
    return sorted(int(text) for file in files if (text := file.read_text()[:9].strip()).isdigit())


def more_polls(store):
    wanted = store.listings + 4
    eventually(lambda: store.listings >= wanted)


def test_only_the_versions_that_would_serve_are_fetched(store, start):
    for number in (1, 2, 3, 4):
        store.put(version(f"m/{number}", number))
    store.put({"m/model.toml": "labels = { stable = 1 }", "m/4/weights": "broken"})
    client = start()
    assert answer(client) == 3
    assert sorted(weights(store)) == ["m/1", "m/3", "m/4"]
    assert "s3://models/m/4/model.py" in status(client, 4)


def test_in_explicit_mode_a_model_is_fetched_on_request(store, start):
    store.put(version("m/1", 1) | version("other/1", 1))
    client = start(model_control_mode="explicit")
    assert weights(store) == []
    assert client.post("/v2/repository/models/m/load").status_code == 200
    assert (answer(client), weights(store)) == (1, ["m/1"])
    store.is_down = True
    reply = client.post("/v2/repository/models/m/load")
    assert (reply.status_code, answer(client)) == (503, 1)
    assert "s3://models" in reply.json()["error"]


def test_only_what_changed_is_fetched_or_reloaded(store, start, caplog):
    caplog.set_level(logging.INFO, "tensorgate")
    store.put(version("m/1", 1) | version("other/1", 1) | {"m/1/vocabulary": "a b c"})
    client = start()
    store.downloads.clear()
    store.put({"m/1/weights": "2", "other/1/.DS_Store": "x", "other/1/train.log": "x"})
    store.put({"other/model.toml": "labels = { stable = 1 }"})
    wait_for_answer(client, 2)
    more_polls(store)
    assert sorted(store.downloads) == ["m/1/weights", "other/model.toml"]
    assert caplog.text.count("loaded 'other' version 1") == 1


def test_a_version_serves_only_once_it_is_whole_and_holds_up_no_other(store, start):
    store.put(version("m/1", 1))
    client, gate = start(), store.gate("m/1/weights")
    store.put({"m/1/weights": "22"})
    eventually(lambda: len(weights(store)) == 2)
    store.put(version("other/1", 5))
    wait_for_answer(client, 5, "other")
    assert answer(client) == 1
    gate.set()
    wait_for_answer(client, 22)


@pytest.mark.parametrize("first", ["weights", "model.py"])
def test_an_upload_that_pauses_replaces_nothing(store, start, first):
    store.put(version("m/1", 1))
    client, files = start(), version("m/2", 2)
    store.put({f"m/2/{first}": files[f"m/2/{first}"]})
    eventually(lambda: "s3://models/m/2" in status(client, 2))
    assert (answer(client), weights(store)) == (1, ["m/1"])
    store.put(files)
    wait_for_answer(client, 2)


def test_a_download_that_is_overtaken_is_given_up(store, start, cache):
    store.put(version("m/1", 1))
    client, gate = start(), store.gate("m/2/weights")
    store.put(version("m/2", 2, size=4 * MIB))
    eventually(lambda: status(client, 2) == "LOADING" and "m/2" in weights(store))
    store.put(version("m/3", 3))
    wait_for_answer(client, 3)
    gate.set()
    eventually(lambda: not list(cache.glob("files/*.lock")))
    assert cached(cache) == [1, 3]


def test_a_failed_download_is_tried_again_and_reported_once(store, start, caplog, monkeypatch):
    monkeypatch.setattr(reconciler, "_LONGEST_BACKOFF_S", 0.1)
    store.put(version("m/1", 1))
    client = start()
    store.refused_keys = {"m/2/weights"}
    store.put(version("m/2", 2))
    eventually(lambda: store.refusals >= 2)
    eventually(lambda: "cannot download s3://models/m/2: m/2/weights: " in status(client, 2))
    assert answer(client) == 1
    store.refused_keys = set()
    wait_for_answer(client, 2)
    assert caplog.text.count("cannot download") == 1


def test_an_outage_is_two_lines_in_the_log(store, start, caplog):
    store.put(version("m/1", 1))
    client = start(strict_readiness=True)
    caplog.set_level(logging.INFO, "tensorgate")
    store.is_down = True
    more_polls(store)
    assert (answer(client), client.get("/v2/health/ready").status_code) == (1, 200)
    store.is_down = False
    more_polls(store)
    lost, back = [record.message for record in caplog.records if record.name == "tensorgate"]
    assert lost.startswith("cannot read s3://models: ")
    assert back == "s3://models can be read again"


def test_a_listing_that_turns_empty_unloads_nothing(store, start):
    store.put(version("m/1", 1))
    client = start()
    store.files = {}
    more_polls(store)
    assert answer(client) == 1


def test_a_warm_cache_starts_with_no_download_and_even_with_no_store(store, start):
    store.put(version("m/1", 1))
    tensorgate.load("s3://models").close()
    store.downloads.clear()
    assert answer(start(cache_size=0, model_control_mode="none")) == 1
    store.is_down = True
    client = start()
    assert (answer(client), store.downloads) == (1, [])
    store.is_down = False
    store.put(version("m/2", 2))
    wait_for_answer(client, 2)


def test_a_cached_file_that_was_written_to_is_fetched_again(store, start, cache):
    store.put(version("m/1", 1))
    tensorgate.load("s3://models").close()
    (file,) = [file for file in (cache / "files").iterdir() if file.read_text() == "1"]
    file.chmod(0o644)
    file.write_text("7")
    assert answer(start()) == 1


def test_a_cache_that_is_deleted_is_made_again(store, start, cache):
    store.put(version("m/1", 1))
    client = start()
    cache.rename(cache.with_name("deleted"))
    store.put(version("m/2", 2))
    wait_for_answer(client, 2)


def test_two_servers_share_one_download(store, monkeypatch):
    store.put(version("m/1", 11))
    gate, waits, wait = store.gate("m/1/weights"), [], progress.Progress.wait

    def note(self, seconds):
        if seconds and weights(store):
            waits.append(seconds)
        wait(self, seconds)

    monkeypatch.setattr(progress.Progress, "wait", note)
    with ThreadPoolExecutor() as pool:
        loading = [pool.submit(tensorgate.load, "s3://models") for _ in range(2)]
        eventually(lambda: waits, "the second server to wait its turn")
        gate.set()
    for future in loading:
        with future.result() as models:
            assert models.infer("m", {"x": [0]})["y"] == [11]
    assert weights(store) == ["m/1"]


def test_old_files_go_first_and_never_from_under_any_server(store, start, cache):
    store.put(version("m/1", 1, MIB))
    pinned, client = start(model_control_mode="none"), start(cache_size="1.5MiB")
    for number in (2, 3, 4):
        store.put(version(f"m/{number}", number, MIB))
        eventually(lambda old=number - 1: status(client, old) == "END")
    assert cached(cache) == [1, 3, 4]
    shutil.rmtree(cache / "files")
    assert (answer(pinned), answer(client)) == (1, 4)


def test_a_full_disk_is_made_room_on_or_named(store, start, cache, monkeypatch):
    def usage(_):
        return SimpleNamespace(free=int(2.5 * MIB) - len(cached(cache)) * MIB)

    monkeypatch.setattr(shutil, "disk_usage", usage)
    store.put(version("m/1", 1, MIB))
    client = start()
    for number in (2, 3):
        store.put(version(f"m/{number}", number, MIB))
        eventually(lambda old=number - 1: status(client, old) == "END")
    assert cached(cache) == [2, 3]
    store.put(version("m/4", 4, 2 * MIB))
    eventually(lambda: f"No space left on device for 2.0 MiB in {cache}" in status(client, 4))
    assert (answer(client), cached(cache), "m/4" in weights(store)) == (3, [2, 3], False)


def test_a_long_download_reports_its_progress(store, start, caplog, monkeypatch):
    monkeypatch.setattr(progress, "_REPORT_EVERY_S", 0)
    caplog.set_level(logging.INFO, "tensorgate")
    store.put(version("m/1", 1, 4 * MIB))
    start()
    for line in ("downloading s3://models/m/1: 1 file, 4.0 MiB", "% of 4.0 MiB", ": 4.0 MiB in "):
        assert line in caplog.text


def test_a_model_known_by_its_first_bytes_is_found_with_no_download(store):
    store.put({"m/trees.json": '{"learner"'.ljust(MIB), "notes/a.json": "{}".ljust(MIB)})
    assert list(Repository(read_settings(path="s3://models")).scan()) == ["m"]
    assert store.downloads == []


def test_a_label_file_beside_the_versions_comes_too(store):
    store.put({"m/1/model.onnx": adder(1), "m/names": "cat", "m/unrelated": "x"})
    store.put({"m/model.toml": '[classes.y]\nlabels = "names"'})
    (load,) = Repository(read_settings(path="s3://models")).scan()["m"].specs
    assert [file.key for file in load.download.files] == ["m/1/model.onnx", "m/names"]


@pytest.mark.parametrize("key", ["../../../../escape", "m/1/../../../../../../escape", "m//escape"])
def test_a_key_that_leads_elsewhere_is_named_and_not_written(store, tmp_path, key):
    store.put(version("m/1", 1) | {key: READER})
    with pytest.raises(ValueError, match=r"s3://models: .*escape"):
        tensorgate.load("s3://models")
    assert list(tmp_path.rglob("escape")) == []


def test_keys_that_cannot_be_files_are_passed_over_and_folder_markers_are_not(store, start, caplog):
    store.put({"m/": "", "m/1/": "", f"m/1/{'n' * 256}": "x", "m/1/a": "x", "m/1/a/b": "x"})
    store.put(version("m/1", 1))
    assert answer(start()) == 1
    (warning,) = caplog.messages
    assert "ignoring 'm/1/a', 'm/1/nnn" in warning


@pytest.mark.parametrize("stall", ["", "m/1/weights"], ids=["listing", "download"])
def test_a_store_that_hangs_stops_neither_liveness_nor_shutdown(store, serve, cache, stall):
    store.put(version("m/1", 1, 4 * MIB))
    store.gate(stall)
    server = serve("s3://models", ready=False).wait_until_listening()
    eventually(lambda: weights(store) if stall else store.listings)
    assert server.http.get("/v2/health/live").status_code == 200
    assert server.http.get("/v2/health/ready").status_code != 200
    assert server.stop() == 0
    assert "Traceback" not in server.log


def test_an_app_closes_while_its_store_hangs(store):
    store.put(version("m/1", 1))
    with TestClient(tensorgate.create_app("s3://models", poll_interval_s=0.05)):
        store.gate("")
        listings = store.listings
        eventually(lambda: store.listings > listings)
    assert any(frame.f_code.co_name == "list" for frame in sys._current_frames().values())


def test_what_a_killed_server_left_is_removed_and_never_served(store, serve, start, cache):
    store.put(version("m/1", 1, 4 * MIB))
    gate = store.gate("m/1/weights")
    server = serve("s3://models", ready=False)
    server.wait_for_log("downloading s3://models/m/1")
    server.process.send_signal(signal.SIGKILL)
    server.process.wait()
    (left,) = (cache / "servers").iterdir()
    gate.set()
    assert answer(start()) == 1
    assert (left.exists(), weights(store)) == (False, ["m/1", "m/1"])
