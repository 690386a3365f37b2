import pytest

from tests.http.console.browser import CHROMIUM
from tests.support import PATIENCE_S


# Not for the session: Playwright keeps an event loop running in this thread while it is open.
@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE_S * 1000)
    # Chromium calls home at start, by a way that a page's routes do not see.
    no_lookups = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM, args=[no_lookups, "--no-proxy-server", "--disable-quic"]
        )
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """A test fails if its page throws, or tries anything that the security policy forbids."""
    errors = []
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(PATIENCE_S * 1000)
    page = context.new_page()
    page.on("pageerror", lambda error: errors.append(error.stack))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    yield page
    context.close()
    assert [error for error in errors if not error.startswith("Failed to load resource")] == []
