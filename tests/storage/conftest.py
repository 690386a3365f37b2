import contextlib
import os

import pytest
from fastapi.testclient import TestClient

import tensorgate
from tests.storage.fake_store import FakeStore
from tests.storage.s3_server import KEY, SECRET


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The cache folder. No test finds the machine's own credentials, or goes looking for any."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "S3_", "GOOGLE_", "AZURE_", "TENSORGATE_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws-config"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "aws-credentials"))
    monkeypatch.setenv("TENSORGATE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def serve(serve, cache):
    return lambda *arguments, **options: serve(*arguments, f"--cache-dir={cache}", **options)


@pytest.fixture
def store(monkeypatch, cache):
    """It is s3://models."""
    with FakeStore() as fake:
        monkeypatch.setenv("AWS_ENDPOINT_URL", fake.url)
        monkeypatch.setenv("AWS_METADATA_ENDPOINT", fake.url)
        yield fake


@pytest.fixture
def start(store):
    """Start an app in this process; it is stopped after the test."""
    with contextlib.ExitStack() as stack:

        def client(url="s3://models", **settings):
            app = tensorgate.create_app(url, **{"poll_interval_s": 0.05, **settings})
            return stack.enter_context(TestClient(app))

        yield client
