"""The console in a browser, while servers, models and keys come and go."""

import contextlib
import json
import re
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import uvicorn
from fastapi import FastAPI

from tensorgate import create_app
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
from tests.http.console.models import DOUBLE
from tests.support import PATIENCE_S, eventually, write_model

pytestmark = IN_A_BROWSER

KEY = "sésame-✓"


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


@contextlib.contextmanager
def behind_a_proxy(server, prefix):
    """It strips the prefix, tells the server nothing of it, and opens a connection each time."""

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith(prefix + "/"):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            key = self.headers.get("authorization", "").encode("latin-1")
            headers = {"authorization": key, "connection": "close"}
            path = self.path.removeprefix(prefix)
            reply = client.request(self.command, path, content=body, headers=headers)
            with contextlib.suppress(ConnectionError):
                self.send_response(reply.status_code)
                for name, value in reply.headers.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(reply.content)
            return None

        do_GET = do_POST = forward

    with (
        httpx.Client(base_url=server.url, timeout=PATIENCE_S, trust_env=False) as client,
        ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy,
    ):
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}{prefix}"
        finally:
            proxy.shutdown()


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


def test_keys_and_plots_with_two_workers_behind_a_proxy(repository, serve, page, tmp_path):
    def unlock(key):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")

    write_model(repository, "double", DOUBLE)
    (keys := tmp_path / "keys.txt").write_text(KEY, "utf-8")
    server = serve(repository, "--workers=2", f"--api-keys-file={keys}")
    with behind_a_proxy(server, "/team/a") as url:
        page.goto(f"{url}/ui")
        expect(page.get_by_label("API key")).to_be_focused()
        assert "double" not in page.content()
        unlock("wrong")
        expect(page.get_by_role("alert")).to_have_text("The server does not accept that key.")
        unlock(f" {KEY} ")
        expect(page.get_by_role("banner")).to_contain_text("2 workers")

        open_model(page, url, "double", "TF-Serving")
        editor(page).fill('{"instances": [1, 2, 3]}')
        for _ in range(4):
            assert send(page) == '{"predictions": [2, 4, 6]}'
        command = copied_curl(page)
        assert KEY not in command + page.url + page.content()
        assert json.loads(run_in_shell(command, tmp_path, KEY=KEY)) == {"predictions": [2, 4, 6]}

        expect(page.locator("#counts")).to_have_text("5 requests · 0 failed · 0 waiting")
        expect(page.get_by_role("group", name="Batch size").locator("dd")).to_have_text("3")
        for plot in (r"Request rate .* peak is (?!0/s)", r"Latency .* peak is [\d.]+ m?s"):
            expect(
                page.get_by_role("img", name=re.compile(plot.replace("/", r"\/")))
            ).to_be_visible()
        expect(page.get_by_text("Several servers answer")).to_be_hidden()

        keys.write_text("another")
        expect(page.get_by_role("alert")).to_have_text("The server does not accept that key.")
        expect(editor(page)).to_be_hidden()
        unlock("another")
        expect(editor(page)).to_be_visible()
        page.reload()
        expect(editor(page)).to_have_value('{"instances": [1, 2, 3]}')
        button(page, "Forget key").click()
        expect(page.get_by_label("API key")).to_be_visible()
        assert "another" not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")
