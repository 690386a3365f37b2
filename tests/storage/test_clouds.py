"""Google's and Azure's clients, against a stand-in on loopback."""

import json

import pytest

from tests.storage.models import answer, version, wait_for_answer

pytestmark = pytest.mark.heavy


def assert_it_follows(store, start, url):
    store.put(version("all/m/1", 1))
    client = start(url)
    assert answer(client) == 1
    store.put(version("all/m/2", 2))
    wait_for_answer(client, 2)


def test_google(store, start, monkeypatch):
    account = dict.fromkeys(("client_email", "private_key", "private_key_id"), "")
    account |= {"gcs_base_url": store.url, "disable_oauth": True}
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
    monkeypatch.setenv("GOOGLE_BASE_URL", store.url)
    assert_it_follows(store, start, "gs://models/all")


@pytest.mark.parametrize(
    ("url", "key_name", "account"),
    [
        ("az://models/all", "AZURE_STORAGE_ACCOUNT_KEY", "usual"),
        ("as://tritons/models/all", "AZURE_STORAGE_KEY", "tritons"),
    ],
)
def test_azure(store, start, monkeypatch, url, key_name, account):
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", store.url)
    monkeypatch.setenv("AZURE_MSI_ENDPOINT", store.url)
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "usual")
    monkeypatch.setenv(key_name, "dGVzdA==")
    assert_it_follows(store, start, url)
    assert store.last_headers["Authorization"].startswith(f"SharedKey {account}:")
