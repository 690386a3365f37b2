"""`/docs` and the OpenAPI document behind it."""

import json
import shutil

import jsonschema
import pytest

from tests.support import ROOT

DOCUMENT = json.loads((ROOT / "schemas/openapi.json").read_text("utf-8"))
CHROMIUM = shutil.which("chromium")


def examples():
    """Each example body, and each GET, at the path that the parameters' examples spell."""
    for template, operations in DOCUMENT["paths"].items():
        for method, operation in operations.items():
            in_path = [p for p in operation.get("parameters", []) if p["in"] == "path"]
            path = template.format(**{p["name"]: p["example"] for p in in_path})
            content = operation.get("requestBody", {}).get("content", {})
            for title, example in content.get("application/json", {}).get("examples", {}).items():
                yield pytest.param(method, path, example["value"], operation, id=f"{path} {title}")
            # The demo has no text model to retrieve.
            if method == "get" and template != "/openai/v1/models/{name}":
                yield pytest.param(method, path, None, operation, id=path)


def validate(value, content):
    jsonschema.validate(value, {**content["schema"], "components": DOCUMENT["components"]})


def test_the_served_document_is_the_one_in_schemas(demo):
    assert demo.http.get("/openapi.json").json() == DOCUMENT


@pytest.mark.parametrize("path", ["/v2/models/{name}/infer", "/v1/models/{name}:predict"])
def test_tables_are_listed(path):
    operation = DOCUMENT["paths"][path]["post"]
    for part in (operation["requestBody"], operation["responses"]["200"]):
        assert {"text/csv", "application/vnd.apache.parquet"} <= part["content"].keys()


def test_401_is_listed_for_the_routes_that_need_a_key():
    assert "401" in DOCUMENT["paths"]["/v2/models/{name}/infer"]["post"]["responses"]
    assert "401" not in DOCUMENT["paths"]["/v2/health/live"]["get"]["responses"]


def test_the_root_points_to_the_console_and_the_docs(demo):
    assert {"/ui,", "/docs"} <= set(demo.http.get("/").json()["error"].split())


def test_both_dialects_have_examples():
    paths = {example.values[1] for example in examples()}
    assert {"/v2/models/iris/infer", "/v1/models/iris:predict"} <= paths


@pytest.mark.parametrize(("method", "path", "body", "operation"), list(examples()))
def test_an_example_runs_and_fits_its_schemas(demo, method, path, body, operation):
    if body is not None:
        validate(body, operation["requestBody"]["content"]["application/json"])
    reply = demo.http.request(method, path, json=body)
    assert reply.status_code == 200, reply.text
    media_type = reply.headers["content-type"].partition(";")[0]
    value = reply.json() if media_type == "application/json" else reply.text
    if media_type == "text/event-stream":  # Its schema is that of one event.
        value = dict(line.split(": ", 1) for line in value.splitlines() if line)
    validate(value, operation["responses"]["200"]["content"][media_type])


@pytest.fixture
def page():
    from playwright.sync_api import sync_playwright

    # Chromium calls home at start, by a way that a page's routes do not see.
    no_lookups = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM, args=[no_lookups, "--no-proxy-server", "--disable-quic"]
        )
        yield browser.new_page()
        browser.close()


@pytest.mark.heavy
@pytest.mark.skipif(not CHROMIUM, reason="chromium is not on PATH")
def test_try_it_out_works_offline(demo, page, tmp_path):
    blocked, errors = [], []

    def block(route):
        blocked.append(route.request.url)
        route.abort()

    page.route(lambda url: not url.startswith(f"{demo.url}/"), block)
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.goto(f"{demo.url}/docs")
    for path in ("/v2/models/{name}/infer", "/v1/models/{name}:predict"):
        operation = page.locator(".opblock", has=page.locator(f'[data-path="{path}"]'))
        operation.locator(".opblock-summary-control").click()
        operation.get_by_role("button", name="Try it out").click()
        operation.get_by_role("button", name="Execute").click()
        reply = operation.locator(".live-responses-table .response")
        assert reply.locator(".response-col_status").inner_text() == "200"
        assert "setosa" in reply.inner_text()
    page.screenshot(path=tmp_path / "docs.png", full_page=True)
    assert (blocked, errors) == ([], [])
