"""The console in a browser, against one server whose models do not change."""

import hashlib
import json
import random
from urllib.parse import urlencode

import pytest

from tests.gates import HOLD, Gate
from tests.http.console.browser import (
    ALSO_IN_FIREFOX,
    IN_A_BROWSER,
    badge,
    button,
    choose,
    copied_curl,
    editor,
    expect,
    open_model,
    reply_pane,
    run_in_shell,
    send,
    start_ticker,
)
from tests.http.console.models import MARKUP, write_models
from tests.support import Server

pytestmark = IN_A_BROWSER


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    (gate := Gate(folder / "models", "slow")).write()
    with Server(folder, write_models(folder / "models")) as server:
        yield server, gate


@pytest.fixture
def photos(tmp_path):
    """A red one and a blue one."""
    from PIL import Image

    for name, colour in {"red.png": (200, 10, 30), "blue.png": (10, 30, 200)}.items():
        Image.new("RGB", (640, 480), colour).save(tmp_path / name)
    return tmp_path / "red.png", tmp_path / "blue.png"


def fits_the_screen(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def is_at_its_end(pane):
    return pane.evaluate(
        "x => x.scrollTop > 0 && x.scrollHeight - x.scrollTop - x.clientHeight < 2"
    )


@ALSO_IN_FIREFOX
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
    page.evaluate("history.back()")
    expect(page.get_by_role("heading", level=1)).to_have_text("All models")
    assert [url for url in requested if not url.startswith(f"{server.url}/")] == []


@ALSO_IN_FIREFOX
def test_numbers_come_and_go_exactly(server, page):
    open_model(page, server.url, "exact", "TF-Serving")
    columns = '{"id":[18446744073709551615,9007199254740993],"x":[NaN,-Infinity,1.0,-0.0]}'
    editor(page).fill(f'{{"inputs":{columns}}}')
    assert "".join(send(page).split()) == f'{{"outputs":{columns}}}'


@ALSO_IN_FIREFOX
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
    assert send(page, "400 Bad Request") == MARKUP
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
    expect(reply_pane(page)).to_contain_text('"letter":"z"')
    button(page, "Cancel").click()
    expect(badge(page)).to_have_text("Cancelled")
    expect(page.locator("#reply-error")).to_be_empty()
    expect(button(page, "Send")).to_be_focused()
    expect(reply_pane(page)).to_contain_text('"letter":"z"')


@ALSO_IN_FIREFOX
def test_a_stream_that_fails_says_so(server, page, tmp_path):
    open_model(page, server.url, "ticker")
    order = start_ticker(page, tmp_path, 12)
    expect(badge(page)).to_have_text("Streaming")
    order("raise")
    expect(badge(page)).to_have_text("Failed")
    expect(page.locator("#reply-status")).to_contain_text("12 events")
    expect(page.locator("#reply-error")).to_contain_text('the "ticker" broke')
    assert is_at_its_end(reply_pane(page))


@ALSO_IN_FIREFOX
def test_the_newest_event_stays_in_view_unless_the_reader_scrolls_up(server, page, tmp_path):
    open_model(page, server.url, "ticker")
    pane, order = reply_pane(page), start_ticker(page, tmp_path, 30)
    assert is_at_its_end(pane)
    pane.evaluate("x => { x.scrollTop = 100; }")
    order("more")
    expect(pane).to_contain_text("<tick 60>")
    assert pane.evaluate("x => x.scrollTop") == 100
    pane.evaluate("x => { x.scrollTop = x.scrollHeight; }")
    order("more")
    order("end")
    expect(badge(page)).to_have_text("200 OK")
    expect(pane).to_contain_text("<tick 90>")
    assert is_at_its_end(pane)


def test_a_long_stream_keeps_its_newest_events(server, page, tmp_path):
    open_model(page, server.url, "ticker")
    order = start_ticker(page, tmp_path, 200, width=1000)
    expect(page.locator("#reply-note")).to_contain_text("Only the newest events")
    assert len(reply_pane(page).text_content()) <= 64 << 10
    assert is_at_its_end(reply_pane(page))
    order("end")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.path().read_text().count("<tick ") == 200


@pytest.mark.parametrize("dialect", ["KServe v2", "TF-Serving"])
def test_files_are_sent_by_the_page_and_by_its_curl(server, page, tmp_path, dialect):
    files = [tmp_path / 'it\'s "big" $(x).bin', tmp_path / "-empty"]
    files[0].write_bytes(random.Random(0).randbytes(300_000))
    files[1].write_bytes(b"")
    open_model(page, server.url, "digest", dialect)
    typed = editor(page).input_value().replace('"tag": 1', '"tag": 9007199254740993')
    editor(page).fill(typed.replace('"data": [1]', '"data": [9007199254740993]'))
    with page.expect_file_chooser() as chooser:
        button(page, "Choose file…").click()
    chooser.value.set_files(files)
    expect(page.locator("#attachments li")).to_have_count(2)
    reply = json.loads(send(page))
    digests = reply["predictions"] if "predictions" in reply else reply["outputs"][0]["data"]
    assert digests == [f"9007199254740993 {hashlib.md5(x.read_bytes()).hexdigest()}" for x in files]
    assert json.loads(run_in_shell(copied_curl(page), tmp_path)) == reply


def test_an_image_input_takes_photos(server, page, photos):
    photo, _ = photos
    open_model(page, server.url, "colour", "TF-Serving")
    expect(page.get_by_role("table", name="Inputs")).to_contain_text("or BYTES [-1]")
    editor(page).fill('{"instances": [')
    choose(page, photo)
    expect(page.locator("#request-note")).to_contain_text("not a JSON object")
    expect(editor(page)).to_have_value('{"instances": [')
    button(page, "Reset").click()
    choose(page, photo)
    expect(page.locator("#attachments img")).to_have_js_property("naturalWidth", 640)
    assert json.loads(send(page)) == {"predictions": [[200, 10, 30]]}

    for action in ("Send", "Copy as curl"):
        page.reload()  # The text is kept; a browser does not hand the file over again.
        button(page, action).click()
        expect(page.locator("#request-note")).to_contain_text("red.png, which this page does not")
    choose(page, photo)
    assert json.loads(send(page)) == {"predictions": [[200, 10, 30]]}


@ALSO_IN_FIREFOX
def test_a_photo_stays_when_the_dialect_changes(server, page, photos):
    red, blue = photos
    open_model(page, server.url, "colour")
    expect(page.locator("#attachments")).to_contain_text("a grey square")
    choose(page, red)
    page.get_by_role("radio", name="TF-Serving").check()
    assert json.loads(send(page)) == {"predictions": [[200, 10, 30]]}
    choose(page, blue)
    page.get_by_role("radio", name="KServe v2").check()
    assert json.loads(send(page))["outputs"][0]["data"] == [10, 30, 200]
    expect(page.locator("#attachments")).not_to_contain_text("grey")


def test_a_reply_is_marked_as_old_while_the_request_differs(server, page, photos):
    red, blue = photos
    mark = page.get_by_text("Old reply")
    open_model(page, server.url, "colour", "TF-Serving")
    choose(page, red)
    send(page)
    expect(mark).to_be_hidden()
    typed = editor(page).input_value()
    editor(page).fill(typed + " ")
    expect(mark).to_be_visible()
    editor(page).fill(typed)
    expect(mark).to_be_hidden()
    choose(page, blue.replace(red))  # Another photo, though the text is the same.
    expect(mark).to_be_visible()
    assert json.loads(send(page)) == {"predictions": [[10, 30, 200]]}
    expect(mark).to_be_hidden()


def test_the_curl_for_two_files_of_one_name_runs(server, page, tmp_path):
    files = [tmp_path / "a/same", tmp_path / "b/same", tmp_path / "other"]
    for index, file in enumerate(files):
        file.parent.mkdir(exist_ok=True)
        file.write_text(f"file {index}")
    open_model(page, server.url, "digest", "TF-Serving")
    choose(page, *files)
    reply = json.loads(send(page))
    assert reply["predictions"] == [f"1 {hashlib.md5(x.read_bytes()).hexdigest()}" for x in files]
    assert json.loads(run_in_shell(copied_curl(page), tmp_path)) == reply


@ALSO_IN_FIREFOX
def test_a_double_click_is_one_click(site, page):
    server, gate = site
    gate.forget()
    open_model(page, server.url, "slow", "TF-Serving")
    editor(page).fill(body := json.dumps({"inputs": {"x": [HOLD]}}))
    with gate.marker("hold"):
        button(page, "Send").dblclick()
        expect(badge(page)).to_have_text("Waiting")
        editor(page).press("Control+Enter")
    expect(badge(page)).to_have_text("200 OK")
    assert gate.calls() == [[HOLD]]
    button(page, "Reset").dblclick()
    expect(editor(page)).not_to_have_value(body)


@ALSO_IN_FIREFOX
def test_an_error_is_plain_text_and_its_line_has_a_number(server, page):
    open_model(page, server.url, "double", "TF-Serving")
    editor(page).fill('{"instances": [\n' + "1,\n" * 40 + '"a" "b"]}')
    reply = send(page, "400 Bad Request")
    assert reply.startswith("the body is not valid JSON")
    assert "line 42" in reply
    assert '\\"' not in reply
    editor(page).evaluate("box => { box.scrollTop = box.scrollHeight; }")
    numbers = page.locator("#line-numbers")
    assert numbers.text_content().split() == [str(number) for number in range(1, 43)]
    expect(numbers).not_to_have_css("translate", "0px")
    box, column = editor(page).bounding_box(), numbers.bounding_box()
    assert 0 <= box["y"] + box["height"] - column["y"] - column["height"] < 30


def test_a_body_that_lacks_its_last_brace_is_told_so(server, page):
    open_model(page, server.url, "double", "TF-Serving")
    editor(page).fill('{"instances": [1]\n')
    assert "closing" in send(page, "400 Bad Request")


@pytest.mark.parametrize(
    ("choice", "notice"),
    [
        ({"model": "double", "version": "7"}, "Version 7 does not serve. The model has no such"),
        ({"model": "broken", "version": "1"}, 'Version 1 does not serve. Its state is "failed"'),
        ({"model": "double", "signature": "gone"}, 'has no signature "gone"'),
    ],
)
def test_a_link_to_what_does_not_serve_says_so(server, page, choice, notice):
    page.goto(f"{server.url}/ui#{urlencode(choice)}")
    expect(page.get_by_text(notice)).to_be_visible()
    assert editor(page).is_visible() == ("signature" in choice)


def test_the_rows_add_up_to_the_total(server, page):
    for _ in range(3):
        assert server.predict("nobody", instances=[1]).status_code == 404
    server.predict("double", instances=[1])
    page.goto(f"{server.url}/ui")
    expect(page.get_by_role("row", name="Unknown models").locator(".number")).to_have_text(
        ["3"] * 2
    )
    for search in ("", "wide"):
        page.get_by_label("Search models").fill(search)
        expect(page.get_by_role("row", name="Other models")).to_have_count(1 if search else 0)
        rows = page.locator("#model-table td:nth-child(3)").all_text_contents()
        expect(page.locator("#counts")).to_contain_text(f"{sum(map(int, rows))} requests")


def test_latency_has_no_value_while_there_are_no_requests(server, page):
    open_model(page, server.url, "double")
    rate, latency = (page.get_by_role("group", name=x) for x in ("Request rate", "Latency"))
    expect(rate.locator("dd")).to_have_text(["0/s", "0/s"])
    send(page)
    expect(latency.get_by_role("img", name="the peak is")).to_be_visible()
    expect(rate.locator("dd")).to_have_text(["0/s", "0/s"])
    expect(latency.locator("dd")).to_have_text(["\N{EN DASH}"] * 2)
    latency.get_by_role("img").hover()
    expect(latency.locator("dd").first).to_contain_text("s")


@ALSO_IN_FIREFOX
def test_a_phone_s_strip_scrolls_to_the_current_model(server, page):
    page.set_viewport_size({"width": 360, "height": 640})
    for name in ("wide", "broken"):
        page.goto(f"{server.url}/ui#model={name}")
        link = page.get_by_role("navigation").get_by_role("link", name=name)
        expect(link).to_be_in_viewport(ratio=0.99)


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


@ALSO_IN_FIREFOX
def test_it_fits_a_phone_and_works_by_keyboard(server, page):
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(f"{server.url}/ui")
    link = page.get_by_role("navigation").get_by_role("link", name=MARKUP)
    link.focus()
    assert fits_the_screen(page)
    with page.expect_response("**/ui/api/state?*"):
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
    assert fits_the_screen(page)


def test_the_search_and_a_model_that_is_not_there(server, page):
    page.goto(f"{server.url}/ui#model=nobody")
    expect(page.get_by_text("no model of this name")).to_be_visible()
    page.get_by_role("link", name="All models").click()
    page.get_by_label("Search models").fill(" CO")
    expect(page.get_by_role("table").get_by_role("link")).to_have_text(["colour", "count"])
    page.get_by_label("Search models").fill("zzz")
    expect(page.get_by_text("No model matches")).to_be_visible()
