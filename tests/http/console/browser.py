"""What a user does on the console's page."""

import os
import subprocess
from urllib.parse import urlencode

import pytest

from tests.support import PATIENCE_S

IN_A_BROWSER = pytest.mark.heavy
ALSO_IN_FIREFOX = pytest.mark.parametrize("page", ["chromium", "firefox"], indirect=True)


def expect(locator):
    from playwright.sync_api import expect

    return expect(locator)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def editor(page):
    return page.get_by_label("Request body")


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
    reply = page.get_by_role("region", name="Reply").text_content()
    assert page.locator("#reply-status .state").text_content() == status, reply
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
