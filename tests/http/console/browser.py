"""What a user does on the console's page."""

import json
import os
import subprocess
from urllib.parse import urlencode

import pytest

from tests.support import PATIENCE_S, eventually

IN_A_BROWSER = pytest.mark.heavy
ALSO_IN_FIREFOX = pytest.mark.parametrize("page", ["chromium", "firefox"], indirect=True)


def expect(locator):
    from playwright.sync_api import expect

    return expect(locator)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def editor(page):
    return page.get_by_label("Request body")


def reply_pane(page):
    return page.get_by_role("region", name="Reply", exact=True)


def badge(page):
    return page.locator("#reply-status .state")


def choose(page, *files):
    page.locator("#files").set_input_files(files)


def start_ticker(page, folder, count, width=0):
    """Gives the function that tells the stream to send "more", to "raise" or to "end"."""

    def order(word):
        (folder / "written").write_text(word)
        (folder / "written").rename(folder / "order")
        eventually(lambda: not (folder / "order").exists(), "the model to read its order")

    editor(page).fill(json.dumps({"count": count, "width": width, "folder": str(folder)}))
    button(page, "Send").click()
    expect(reply_pane(page)).to_contain_text(f"<tick {count}>")
    return order


def open_model(page, url, model, dialect="KServe v2", **choice):
    page.goto(f"{url}/ui#{urlencode({'model': model, **choice})}")
    expect(page.get_by_role("heading", level=1)).to_have_text(model)
    page.get_by_role("radio", name=dialect).check()


def send(page, status="200 OK"):
    """Return the reply's text as it is shown."""
    before = page.locator("#download").get_attribute("href")
    button(page, "Send").click()
    expect(page.locator("#download")).not_to_have_attribute("href", before or "")
    expect(page.locator("#download")).to_be_visible()
    reply = reply_pane(page).text_content()
    assert badge(page).text_content() == status, reply
    return reply


def copied_curl(page):
    button(page, "Copy as curl").click()
    expect(page.locator("#request-note")).to_contain_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def run_in_shell(command, folder, shell="sh", **variables):
    """From a file, as an argument could not hold the longer commands."""
    (script := folder / "pasted.sh").write_text(command, "utf-8", newline="")
    env = {"PATH": os.environ["PATH"], **variables}
    done = subprocess.run(
        [shell, script], cwd=folder, env=env, capture_output=True, timeout=PATIENCE_S
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
