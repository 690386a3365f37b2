"""The console of a server that has thousands of models, and loads them on demand."""

import json

import pytest

from tests.gates import metric
from tests.http.console.browser import (
    IN_A_BROWSER,
    button,
    editor,
    expect,
    send,
)
from tests.http.console.models import DOUBLE
from tests.support import Server, eventually, write_model

COUNT = 2000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    for number in range(COUNT - 1):
        write_model(folder / "models", f"m{number}", DOUBLE)
    write_model(folder / "models", "zz-broken", "raise RuntimeError('no weights')")
    flags = "--model-control-mode=on-demand", "--max-loaded-models=2"
    with Server(folder, folder / "models", *flags) as server:
        yield server


def state(server, **query):
    return server.http.get("/ui/api/state", params=query).json()


def names(server, **query):
    return [model["name"] for model in state(server, **query)["models"]]


def test_the_state_is_bounded_and_loads_nothing(server):
    before = metric(server, "version_state")
    found = state(server, model="m999")
    assert (found["model_count"], len(found["models"])) == (COUNT, 100)
    assert len(json.dumps(found)) < 12_000
    assert found["model"]["versions"] == []
    assert "m999" in names(server, model="m999")
    assert server.http.get("/ui/api/model?name=m999").status_code == 404
    assert metric(server, "version_state") == before


def test_the_list_has_what_a_reader_looks_for(server):
    assert server.predict("zz-broken", instances=[1]).is_error
    assert server.predict("m998", instances=[1]).is_success
    assert {"zz-broken", "m998"} <= set(names(server))
    assert names(server, search=" M199") == ["m199", *(f"m199{digit}" for digit in range(9))]


def test_the_server_s_totals_keep_what_unloaded_models_did(server):
    before = state(server)["traffic"]
    for number in range(5):
        assert server.predict(f"m{number}", instances=[1, 2]).is_success
    eventually(lambda: not state(server, model="m0")["model"]["versions"], "m0 to be unloaded")
    after = state(server)["traffic"]
    assert [after[x] - before.get(x, 0) for x in ("requests", "calls", "rows")] == [5, 5, 10]
    assert metric(server, "requests_total", status="200") <= 2
    assert server.http.get("/v2/models/stats").is_success


@IN_A_BROWSER
def test_a_model_is_found_loaded_and_tried(server, page):
    name = "m1500"
    links = page.get_by_role("navigation").get_by_role("listitem")
    page.goto(f"{server.url}/ui")
    expect(links).to_have_count(100)
    expect(page.get_by_text("Search for the other 1,900")).to_be_attached()
    page.get_by_label("Search models").fill(name)
    expect(links).to_have_text([f"{name}not loaded"])
    links.click()
    expect(page.get_by_text("This model is not loaded")).to_be_visible()
    assert metric(server, "version_state", model=name) == 0
    button(page, "Load it").click()
    page.get_by_role("radio", name="TF-Serving").check()
    editor(page).fill('{"instances": [4]}')

    # An open page does not keep the model loaded, and its editor outlasts the model.
    for other in ("m10", "m11"):
        assert server.predict(other, instances=[1]).is_success
    expect(links).to_have_text([f"{name}not loaded"])
    assert send(page) == '{"predictions": [8]}'
    expect(links).to_have_text([f"{name}serving"])
