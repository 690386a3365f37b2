"""What the console shows of a traffic split and of a shadow."""

import re
from collections import Counter

import pytest

from tests.http.console.browser import ALSO_IN_FIREFOX, IN_A_BROWSER, expect, open_model, send
from tests.support import Server, write_model

pytestmark = IN_A_BROWSER

MODEL = """
class Rolled(Model):
    inputs = [TensorSpec("x", "INT64", [-1])]
    outputs = [TensorSpec("y", "INT64", [-1])]

    def predict(self, inputs):
        (x,) = inputs["x"]
        if x == {fails_at}:
            raise RuntimeError("told to fail")
        return dict(y=[x + (x == {differs_at})])
"""
SPLIT = """
traffic = { stable = 75, canary = 25 }
labels = { stable = 1, canary = 2 }
"""
STABLE, CANDIDATE = MODEL.format(fails_at=0, differs_at=0), MODEL.format(fails_at=3, differs_at=2)
TIME = re.compile(r"^[\d.]+ m?s$")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rollouts")
    for name, config in {"split": SPLIT, "shadowed": "shadow = 2"}.items():
        write_model(folder / "models", name, STABLE, config=config)
        write_model(folder / "models", name, CANDIDATE, version=2)
    write_model(folder / "models", "half", STABLE, config=SPLIT)
    write_model(folder / "models", "half", "raise RuntimeError('no')", version=2)
    with Server(folder, folder / "models", "--workers=2") as server:
        yield server


def cells(page, table, row):
    return page.get_by_role("table", name=table).get_by_role("row", name=row).get_by_role("cell")


@ALSO_IN_FIREFOX
def test_the_configured_share_stands_beside_the_real_traffic(server, page):
    open_model(page, server.url, "split")
    stable, canary = (cells(page, "Traffic by version", x) for x in ("stable", "canary"))
    expect(stable.nth(2)).to_have_text("0/s")  # It has a reading to count from.
    expect(page.get_by_role("list", name="Versions")).to_contain_text("25% of traffic")
    by_version = Counter()
    while by_version.total() % 50 or len(by_version) < 2:
        by_version[server.predict("split", instances=[3]).headers["x-model-version"]] += 1
    for row, version, share, failed in [(stable, "1", "75%", "0%"), (canary, "2", "25%", "100%")]:
        real = f"{100 * by_version[version] / by_version.total():g}%"
        expect(row).to_have_text([share, real, re.compile(r"[1-9]\d*/s"), failed, TIME, TIME])


def test_a_version_that_cannot_take_its_share_is_in_the_table(server, page):
    open_model(page, server.url, "half")
    expect(cells(page, "Traffic by version", "Version 2").first).to_have_text("25%")


def test_each_version_s_device_is_listed(repository, serve, page):
    from onnx import TensorProto, helper, save

    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [None]) for name in "xy")
    graph = helper.make_graph([helper.make_node("Relu", ["x"], ["y"])], "relu", [x], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    (repository / "relu").mkdir()
    save(model, repository / "relu/model.onnx")
    page.goto(f"{serve(repository).url}/ui")
    expect(page.get_by_role("row", name="relu")).to_contain_text("on cpu")


def test_a_reply_gives_its_version_and_its_times(server, page):
    open_model(page, server.url, "split", "TF-Serving")
    choice = page.get_by_role("combobox", name="Version")
    expect(choice.locator("option").first).to_have_text("As the server routes")
    for version in "12":
        choice.select_option(version)
        expect(page.locator("#path")).to_contain_text(f"/versions/{version}:")
        send(page)
        expect(page.locator("#reply-status")).to_contain_text(f"version {version}")
        expect(page.locator("#timing dt")).to_contain_text(["queue", "model", "codec"])
        expect(page.locator("#timing dd").first).to_have_text(TIME)


def test_the_shadow_stands_beside_the_served_version(server, page):
    open_model(page, server.url, "shadowed")
    agreement = page.get_by_role("group", name="Agreement")
    expect(agreement).to_contain_text("Nothing is compared yet")
    for x in (1, 1, 1, 1, 1, 2, 2, 3):
        assert server.predict("shadowed", instances=[x]).json() == {"predictions": [x]}
    assert server.predict("shadowed", instances=["text"]).status_code == 400
    expect(page.locator("#counts")).to_contain_text("9 requests · 1 failed")
    expect(agreement.locator("dd")).to_have_text(["5", "2", "1", "0"])
    expect(agreement).to_contain_text("62.5% of 8 requests")
    expect(cells(page, "Served and shadow", "Served")).to_have_text(["0%", TIME, TIME])
    expect(cells(page, "Served and shadow", "version 2")).to_have_text(["12.5%", TIME, TIME])
    expect(cells(page, "Traffic by version", "Version 1").first).to_have_text("100%")
    assert '"model_version": "1"' in send(page)
