"""The console and `/docs` behind nginx, which strips a prefix. The server has keys and workers."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess

import httpx
import pytest

from tests.http.console.browser import (
    ALSO_IN_FIREFOX,
    IN_A_BROWSER,
    badge,
    button,
    copied_curl,
    editor,
    expect,
    open_model,
    reply_pane,
    run_in_shell,
    send,
    start_ticker,
)
from tests.http.console.models import DOUBLE, MARKUP, TICKER
from tests.support import Server, eventually, write_model

pytestmark = IN_A_BROWSER

KEY = "sésame-✓"
# Its location is the one in docs/console.md.
NGINX = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path body; proxy_temp_path proxy;
    fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
    server {{
        listen 127.0.0.1:{port};
        location /team/a/ {{
            proxy_pass {url}/;
            proxy_http_version 1.1;
            client_max_body_size 0;
        }}
        location / {{ return 404; }}
    }}
}}
"""


@contextlib.contextmanager
def behind_nginx(server, folder):
    if not (nginx := shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")):
        pytest.skip("needs nginx")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "nginx.conf").write_text(NGINX.format(port=port, url=server.url))

    def is_listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([nginx, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            eventually(is_listening, "nginx")
            yield f"http://127.0.0.1:{port}/team/a"
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nginx")
    for name in ("double", "iris"):
        write_model(folder / "models", name, DOUBLE)
    write_model(folder / "models", "ticker", TICKER)
    (keys := folder / "keys.txt").write_text(f"{KEY}\nplain", "utf-8")
    flags = "--workers=2", f"--api-keys-file={keys}", "--poll-interval-s=0.1"
    with (
        Server(folder, folder / "models", *flags) as server,
        behind_nginx(server, folder) as url,
    ):
        yield url, folder


def unlock(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


@ALSO_IN_FIREFOX
def test_a_stream_comes_through_event_by_event(site, page, tmp_path):
    url, _ = site
    page.goto(f"{url}/ui/#model=ticker")
    unlock(page, KEY)
    order = start_ticker(page, tmp_path, 1)
    order("more")
    expect(reply_pane(page)).to_contain_text("<tick 2>")
    expect(badge(page)).to_have_text("Streaming")
    order("raise")
    expect(badge(page)).to_have_text("Failed")


@ALSO_IN_FIREFOX
def test_the_api_s_page_works_and_links_back(site, page):
    url, _ = site
    page.goto(f"{url}/ui")
    page.get_by_role("link", name="API docs").click()
    expect(page.locator(".opblock-tag").first).to_contain_text("KServe v2")
    path = page.locator('[data-path="/v1/models/{name}:predict"]')
    operation = page.locator(".opblock", has=path)
    operation.locator(".opblock-summary-control").click()
    operation.get_by_role("button", name="Try it out").click()

    def execute(body, status):
        # In Firefox, Swagger UI does not notice text that `fill` puts in.
        operation.locator("textarea.body-param__text").press("Control+a")
        page.keyboard.type(body)
        operation.get_by_role("button", name="Execute").click()
        reply = operation.locator(".live-responses-table .response")
        expect(reply.locator(".response-col_status")).to_have_text(status)  # Not "Undocumented".
        return reply

    execute("{}", "401")
    page.get_by_role("button", name="Authorize", exact=True).click()
    page.locator(".auth-container input").press_sequentially("plain")
    page.locator(".auth-btn-wrapper .authorize").click()
    expect(page.locator(".auth-container")).to_contain_text("Authorized")
    page.locator(".auth-btn-wrapper .btn-done").click()
    execute("[]", "400")
    reply = execute('{"instances": [4503599627370496501]}', "200")
    expect(reply).to_contain_text("[9007199254740993002]")
    page.get_by_role("link", name="Console").click()
    expect(page.get_by_label("API key")).to_be_visible()


def test_warnings_reach_every_worker_and_go_when_mended(site, page):
    url, folder = site
    strays = [folder / "models/double/v4", folder / "models" / MARKUP]
    warnings = page.get_by_role("region", name=re.compile("warning"))
    page.goto(f"{url}/ui")
    unlock(page, "plain")
    for stray in strays:
        stray.mkdir()
    expect(warnings.get_by_role("listitem")).to_contain_text([MARKUP, "that version's folder 4"])
    expect(page.get_by_role("rowheader", name="double")).to_contain_text("1 warning")
    with httpx.Client(headers={"Authorization": "Bearer plain"}, trust_env=False) as client:
        # nginx opens a connection for each request, so they reach both workers.
        counts = {client.get(f"{url}/ui/api/state").json()["warnings"]["count"] for _ in range(8)}
    assert counts == {2}
    warnings.get_by_role("link", name="double").click()
    expect(warnings.get_by_role("listitem")).to_have_text([re.compile("^/.*v4 is ignored")])
    for stray in strays:
        stray.rmdir()
    expect(warnings).to_be_hidden()
    page.get_by_role("link", name="All models").click()
    expect(page.get_by_role("rowheader", name="double")).to_have_text("double")
    expect(warnings).to_be_hidden()


def test_keys_and_plots(site, page, tmp_path):
    url, folder = site
    page.goto(f"{url}/ui")
    expect(page.get_by_label("API key")).to_be_focused()
    assert "double" not in page.content()
    unlock(page, "wrong")
    expect(page.get_by_role("alert")).to_have_text("The server does not accept that key.")
    unlock(page, f" {KEY} ")
    expect(page.get_by_role("banner")).to_contain_text("2 workers")

    open_model(page, url, "double", "TF-Serving")
    expect(page.get_by_role("group", name="Request rate").locator("dd").first).to_have_text("0/s")
    editor(page).fill('{"instances": [1, 2, 3]}')
    for _ in range(4):
        assert send(page) == '{"predictions": [2, 4, 6]}'
    command = copied_curl(page)
    assert KEY not in command + page.url + page.content()
    assert json.loads(run_in_shell(command, tmp_path, KEY=KEY)) == {"predictions": [2, 4, 6]}

    expect(page.locator("#counts")).to_have_text("5 requests · 0 failed · 0 waiting")
    for plot in (
        r"rate .* peak is (?!0/s)",
        r"Latency .* peak is [\d.]+ m?s",
        "size .* peak is 3$",
    ):
        expect(page.get_by_role("img", name=re.compile(plot.replace("/", r"\/")))).to_be_visible()
    expect(page.get_by_text("Several servers answer")).to_be_hidden()

    (folder / "keys.txt").write_text("plain\nanother")
    expect(page.get_by_role("alert")).to_have_text("The server does not accept that key.")
    expect(editor(page)).to_be_hidden()
    unlock(page, "another")
    expect(editor(page)).to_be_visible()
    page.reload()
    expect(editor(page)).to_have_value('{"instances": [1, 2, 3]}')
    button(page, "Forget key").click()
    expect(page.get_by_label("API key")).to_be_visible()
    assert page.evaluate("sessionStorage.length + localStorage.length") == 0
