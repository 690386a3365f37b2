import shutil
from functools import cache

import pytest

from tests.support import PATIENCE_S

# Both browsers call home at start, by ways that a page's routes do not see.
_CHROMIUM_ARGUMENTS = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-quic",
]
_FIREFOX_PREFERENCES = {
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "datareporting.policy.dataSubmissionEnabled": False,
    "dom.push.connection.enabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "toolkit.telemetry.enabled": False,
    "dom.events.testing.asyncClipboard": True,  # It may read the clipboard without asking.
}


# Not for the session: Playwright keeps an event loop running in this thread while it is open.
@pytest.fixture(scope="module")
def launch():
    """Gives a browser by its name, and starts it on first use."""
    from playwright.sync_api import expect, sync_playwright

    @cache
    def launch(name):
        if not (program := shutil.which(f"{name}-esr") or shutil.which(name)):
            pytest.skip(f"{name} is not on PATH")
        if name == "chromium":
            return playwright.chromium.launch(executable_path=program, args=_CHROMIUM_ARGUMENTS)
        # This channel drives an ordinary Firefox, over WebDriver BiDi.
        return playwright.firefox.launch(
            channel="moz-firefox", executable_path=program, firefox_user_prefs=_FIREFOX_PREFERENCES
        )

    expect.set_options(timeout=PATIENCE_S * 1000)
    with sync_playwright() as playwright:
        yield launch


@pytest.fixture
def page(launch, request):
    """A test fails if its page throws, or tries anything that the security policy forbids."""
    name = getattr(request, "param", "chromium")
    errors = []
    permissions = ["clipboard-read", "clipboard-write"] if name == "chromium" else []
    context = launch(name).new_context(permissions=permissions)
    context.set_default_timeout(PATIENCE_S * 1000)
    page = context.new_page()
    page.on("pageerror", lambda error: errors.append(error.stack))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    yield page
    context.close()
    assert [error for error in errors if not error.startswith("Failed to load resource")] == []
