"""The console in a browser, against one server whose models do not change."""

import hashlib
import json
import random

import pytest

from tests.http.console.browser import (
    IN_A_BROWSER,
    button,
    copied_curl,
    editor,
    expect,
    open_model,
    run_in_shell,
    send,
)
from tests.http.console.models import MARKUP, write_models
from tests.support import Server

pytestmark = IN_A_BROWSER


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    with Server(folder, write_models(folder / "models")) as server:
        yield server


def choose(page, label, *files):
    with page.expect_file_chooser() as chooser:
        button(page, label).click()
    chooser.value.set_files(files)


def test_versions_signatures_and_both_dialects(server, page):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto(f"{server.url}/ui")
    page.get_by_role("table").get_by_role("link", name="double").click()
    versions = page.get_by_role("list", name="Versions").get_by_role("listitem")
    expect(versions).to_have_text(["Version 2 serving", "Version 1 servingstable"])
    expect(page.get_by_role("table", name="Inputs")).to_contain_text("xINT64 [-1]")
    assert json.loads(send(page))["outputs"][0]["data"] == [20]
    page.get_by_role("radio", name="TF-Serving").check()
    page.get_by_role("combobox", name="Version").select_option("1")
    expect(page.locator("#path")).to_have_text("/v1/models/double/versions/1:predict")
    assert send(page) == '{"predictions": [2]}'
    page.go_back()
    expect(page.get_by_role("heading", level=1)).to_have_text("All models")
    assert [url for url in requested if not url.startswith(f"{server.url}/")] == []


@pytest.mark.parametrize("device", ["", "cuda:0,cuda:1"])
def test_the_device_is_shown_if_it_is_known(server, page, device):
    def with_the_device(route):
        route.fulfill(json=route.fetch().json() | {"device": device})

    page.route("**/ui/api/model?*", with_the_device)
    open_model(page, server.url, "double", "TF-Serving")
    second = page.locator("#facts li").nth(1)
    expect(second).to_have_text("on cuda:0, cuda:1" if device else "1 instance (thread)")


def test_numbers_come_and_go_exactly(server, page):
    open_model(page, server.url, "exact", "TF-Serving")
    columns = '{"id":[18446744073709551615,9007199254740993],"x":[NaN,-Infinity,1.0,-0.0]}'
    editor(page).fill(f'{{"inputs":{columns}}}')
    assert "".join(send(page).split()) == f'{{"outputs":{columns}}}'


def test_names_and_errors_stay_text(server, page, tmp_path):
    page.goto(f"{server.url}/ui/")
    expect(page.get_by_role("row", name="broken")).to_contain_text(f"RuntimeError: {MARKUP}")
    page.get_by_role("navigation").get_by_role("link", name=MARKUP).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    expect(page.get_by_role("table", name="Inputs")).to_contain_text(MARKUP)
    reply = json.loads(send(page))
    assert reply["model_name"] == reply["outputs"][0]["name"] == MARKUP
    assert json.loads(run_in_shell(copied_curl(page), tmp_path)) == reply
    editor(page).fill(editor(page).input_value().replace("hello", "fail"))
    assert json.loads(send(page, "400 Bad Request")) == {"error": MARKUP}
    assert page.locator("main img, nav img").count() == 0


def test_a_large_reply_is_cut_short_and_downloads_whole(server, page):
    open_model(page, server.url, "count", "TF-Serving")
    editor(page).fill('{"inputs": 1000000}')
    assert len(send(page)) < 100_000
    expect(page.locator("#reply-note")).to_contain_text("the first 64 KiB")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert json.loads(download.value.path().read_bytes()) == {"outputs": list(range(1_000_000))}

    page.get_by_role("radio", name="KServe v2").check()
    body = json.loads(editor(page).input_value()) | {"parameters": {"binary_data_output": True}}
    editor(page).fill(json.dumps(body))
    assert json.loads(send(page))["outputs"][0]["parameters"] == {"binary_data_size": 8}
    expect(page.locator("#reply-note")).to_contain_text("8 bytes of binary tensors follow")


def test_a_long_example_is_sent_without_being_shown(server, page, tmp_path):
    open_model(page, server.url, "wide", "TF-Serving")
    assert send(page) == '{"predictions": [12000.0]}'
    assert editor(page).input_value() == ""
    assert run_in_shell(copied_curl(page), tmp_path) == b'{"predictions":[12000.0]}'
    button(page, "Edit the example").click()
    assert json.loads(editor(page).input_value()) == {"instances": [[1.0] * 12000]}


def test_a_stream_is_shown_as_it_comes_and_can_be_cancelled(server, page):
    open_model(page, server.url, "stream")
    expect(page.get_by_role("radio", name="TF-Serving")).to_be_hidden()
    assert send(page).count("data: ") == len("hello")
    editor(page).fill('{"word": "z!"}')
    editor(page).press("Control+Enter")
    expect(page.get_by_role("region", name="Reply")).to_contain_text('"letter":"z"')
    button(page, "Cancel").click()
    expect(page.locator("#reply-note")).to_contain_text("broken off")
    expect(page.get_by_role("region", name="Reply")).to_contain_text('"letter":"z"')


@pytest.mark.parametrize("dialect", ["KServe v2", "TF-Serving"])
def test_files_are_sent_by_the_page_and_by_its_curl(server, page, tmp_path, dialect):
    files = [tmp_path / 'it\'s "big" $(x).bin', tmp_path / "-empty"]
    files[0].write_bytes(random.Random(0).randbytes(300_000))
    files[1].write_bytes(b"")
    open_model(page, server.url, "digest", dialect)
    typed = editor(page).input_value().replace('"tag": 1', '"tag": 9007199254740993')
    editor(page).fill(typed.replace('"data": [1]', '"data": [9007199254740993]'))
    choose(page, "Choose file…", *files)
    expect(page.locator("#attachments li")).to_have_count(2)
    reply = json.loads(send(page))
    digests = reply["predictions"] if "predictions" in reply else reply["outputs"][0]["data"]
    assert digests == [f"9007199254740993 {hashlib.md5(x.read_bytes()).hexdigest()}" for x in files]
    assert json.loads(run_in_shell(copied_curl(page), tmp_path)) == reply


def test_an_image_input_takes_photos(server, page, tmp_path):
    from PIL import Image

    Image.new("RGB", (640, 480), (200, 10, 30)).save(photo := tmp_path / "red.png")
    open_model(page, server.url, "colour", "TF-Serving")
    expect(page.get_by_role("table", name="Inputs")).to_contain_text("or BYTES [-1]")
    editor(page).fill('{"instances": [')
    choose(page, "Choose image…", photo)
    expect(page.locator("#request-note")).to_contain_text("not a JSON object")
    expect(editor(page)).to_have_value('{"instances": [')
    button(page, "Reset").click()
    choose(page, "Choose image…", photo)
    expect(page.locator("#attachments img")).to_have_js_property("naturalWidth", 640)
    assert json.loads(send(page)) == {"predictions": [[200, 10, 30]]}

    page.reload()  # The text is kept; a browser does not hand the file over again.
    button(page, "Send").click()
    expect(page.locator("#request-note")).to_contain_text("red.png, which this page does not hold")
    choose(page, "Choose image…", photo)
    assert json.loads(send(page)) == {"predictions": [[200, 10, 30]]}


def test_a_file_may_be_dropped_on_the_editor(server, page):
    open_model(page, server.url, "digest", "TF-Serving")
    dragged = page.evaluate_handle("new DataTransfer()")
    dragged.evaluate("x => x.items.add(new File(['abc'], 'letters'))")
    editor(page).dispatch_event("drop", {"dataTransfer": dragged})
    assert json.loads(send(page)) == {"predictions": [f"1 {hashlib.md5(b'abc').hexdigest()}"]}


def test_plots_pause_and_resume(server, page):
    open_model(page, server.url, "huge")
    button(page, "Pause").click()
    page.get_by_label("Time shown").select_option("5 minutes")
    assert server.infer("huge", inputs=[]).status_code == 400
    expect(page.locator("#counts")).to_contain_text("1 request · 1 failed")
    plot = page.get_by_role("group", name="Request rate")
    expect(plot.get_by_role("img", name="in the last 5 min")).to_contain_text("paused")
    expect(plot.locator(".line.bad")).to_have_count(0)
    button(page, "Resume").click()
    expect(plot.locator(".line.bad")).to_have_count(1)


def test_what_was_typed_is_kept(server, page):
    open_model(page, server.url, "double")
    example = editor(page).input_value()
    editor(page).fill("half a thought")
    page.get_by_role("radio", name="TF-Serving").check()
    expect(editor(page)).to_have_value('{"instances": [1]}')
    page.get_by_role("navigation").get_by_role("link", name="count").click()
    page.get_by_role("radio", name="KServe v2").check()
    page.go_back()
    expect(editor(page)).to_have_value("half a thought")
    page.reload()
    expect(editor(page)).to_have_value("half a thought")
    button(page, "Reset").click()
    expect(editor(page)).to_have_value(example)
    button(page, "Undo reset").click()
    expect(editor(page)).to_have_value("half a thought")


def test_without_a_clipboard_the_command_is_shown(server, page, tmp_path):
    page.add_init_script("delete Navigator.prototype.clipboard")  # As over plain HTTP.
    open_model(page, server.url, "double", "TF-Serving")
    button(page, "Copy as curl").click()
    command = page.get_by_role("dialog").get_by_label("Command")
    expect(command).to_be_focused()
    assert run_in_shell(command.input_value(), tmp_path) == b'{"predictions":[20]}'


def test_it_fits_a_phone_and_works_by_keyboard(server, page):
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(f"{server.url}/ui")
    link = page.get_by_role("navigation").get_by_role("link", name=MARKUP)
    link.focus()
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    with page.expect_response("**/ui/api/state"):
        pass  # A refresh must leave the focus on the link.
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1, name=MARKUP)).to_be_focused()
    expect(editor(page)).to_be_visible()
    for _ in range(10):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.textContent") == "Send":
            break
    page.keyboard.press("Enter")
    expect(page.locator("#reply-status")).to_contain_text("200 OK")
    assert page.evaluate("document.documentElement.scrollWidth") == 320


def test_the_filter_and_a_model_that_is_not_there(server, page):
    page.goto(f"{server.url}/ui#model=nobody")
    expect(page.get_by_text("no model of this name")).to_be_visible()
    page.get_by_role("link", name="All models").click()
    page.get_by_label("Filter models").fill(" CO")
    expect(page.get_by_role("rowheader")).to_have_text(["colour", "count"])
    page.get_by_label("Filter models").fill("zzz")
    expect(page.get_by_text("No model matches")).to_be_visible()
