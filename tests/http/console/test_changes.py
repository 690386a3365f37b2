"""The console in a browser, while servers and models come and go."""

import contextlib
import json
import shutil
import socket
import threading

import uvicorn
from fastapi import FastAPI

from tensorgate import create_app
from tests.http.console.browser import (
    ALSO_IN_FIREFOX,
    IN_A_BROWSER,
    badge,
    button,
    editor,
    expect,
    open_model,
    reply_pane,
    send,
    start_ticker,
)
from tests.http.console.models import DOUBLE, TICKER
from tests.support import PATIENCE_S, eventually, write_model

pytestmark = IN_A_BROWSER


@contextlib.contextmanager
def mounted(repository, port=0):
    """Serve the repository below /ml in a parent app, and give the port."""
    app = create_app(repository, poll_interval_s=0.05)
    parent = FastAPI(lifespan=app.lifespan)
    parent.mount("/ml", app)
    server = uvicorn.Server(uvicorn.Config(parent, log_config=None, ws="none", loop="asyncio"))
    with socket.create_server(("127.0.0.1", port)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            eventually(lambda: server.started)
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join(PATIENCE_S)


def test_a_mounted_app_is_followed_through_rollouts_and_an_outage(repository, page):
    versions = page.get_by_role("list", name="Versions")
    with mounted(repository) as port:
        page.goto(f"http://127.0.0.1:{port}/ml/ui")
        expect(page.get_by_text("No models yet")).to_be_visible()
        write_model(repository, "double", DOUBLE)
        page.get_by_role("navigation").get_by_role("link", name="double").click()
        page.get_by_role("radio", name="TF-Serving").check()
        editor(page).fill('{"instances": [4]}')
        editor(page).evaluate("box => box.setSelectionRange(15, 16)")

        write_model(repository, "double", "import missing_package", version=2)
        expect(versions).to_contain_text("No module named 'missing_package'")
        expect(page.get_by_role("navigation")).to_contain_text("degraded")
        write_model(repository, "double", DOUBLE.replace('"y"', '"z"'), version=3)
        expect(page.get_by_role("table", name="Outputs")).to_contain_text("zINT64")
        page.keyboard.type("5")  # The focus and the selection are where they were.
        assert send(page) == '{"predictions": [10]}'

    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")
    button(page, "Send").click()
    expect(page.locator("#reply-status")).to_have_text("No reply")

    shutil.rmtree(repository / "double")
    write_model(repository, "double", DOUBLE.replace('"y"', '"w"'))
    with mounted(repository, port):
        expect(page.get_by_role("table", name="Outputs")).to_contain_text("wINT64")
        expect(page.get_by_role("alert")).to_be_hidden()
        assert send(page) == '{"predictions": [10]}'
        page.get_by_role("link", name="API docs").click()
        expect(page.locator(".opblock").first).to_be_visible()


def test_a_chosen_version_that_stops_serving_is_not_swapped_for_another(repository, page):
    write_model(repository, "double", DOUBLE, config="versions = {latest = 2}")
    write_model(repository, "double", DOUBLE, version=2)
    with mounted(repository) as port:
        open_model(page, f"http://127.0.0.1:{port}/ml", "double", version="1")
        expect(page.locator("#path")).to_contain_text("/versions/1/")
        write_model(repository, "double", DOUBLE, version=3)
        expect(page.get_by_text("Version 1 does not serve")).to_be_visible()
        expect(editor(page)).to_be_hidden()
        page.get_by_role("link", name="without a version").click()
        assert json.loads(send(page))["model_version"] == "3"
        expect(page.get_by_text("does not serve")).to_be_hidden()


@ALSO_IN_FIREFOX
def test_a_stream_whose_server_dies_is_broken_off(repository, serve, page, tmp_path):
    write_model(repository, "ticker", TICKER)
    server = serve(repository)
    open_model(page, server.url, "ticker")
    start_ticker(page, tmp_path, 3)
    server.process.kill()
    expect(badge(page)).to_have_text("Broken off")
    expect(reply_pane(page)).to_contain_text("<tick 3>")
