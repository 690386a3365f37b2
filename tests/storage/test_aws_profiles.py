"""AWS profiles whose credentials must be fetched."""

import json
import sys

import pytest

from tensorgate.errors import ConfigError
from tensorgate.storage import credentials
from tensorgate.storage.store import open_store
from tensorgate.storage.url import parse_url

pytestmark = pytest.mark.heavy


@pytest.fixture
def profile(store, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_PROFILE", "work")
    monkeypatch.setenv("AWS_CONFIG_FILE", "aws-config")
    monkeypatch.chdir(tmp_path)
    return lambda text: (tmp_path / "aws-config").write_text(f"[profile work]\n{text}\n")


@pytest.mark.parametrize("key", ["role_arn", "sso_session", "credential_process"])
def test_without_boto3_such_a_profile_is_refused(profile, monkeypatch, key):
    monkeypatch.setattr(credentials, "find_spec", lambda name: None)
    profile(f"{key} = x")
    with pytest.raises(ConfigError, match=f"'work' has {key}, which needs boto3"):
        open_store(parse_url("s3://models"))


def test_with_boto3_a_credential_process_signs(profile, store, tmp_path, monkeypatch):
    pytest.importorskip("boto3")
    keys = {"Version": 1, "AccessKeyId": "MADE", "SecretAccessKey": "s", "SessionToken": "t"}
    (tmp_path / "keys.py").write_text(f"print({json.dumps(keys)!r})")
    profile(f"credential_process = {sys.executable} {tmp_path / 'keys.py'}")
    bucket = open_store(parse_url("s3://models"))
    monkeypatch.chdir("/")  # As a model may.
    bucket.list()
    assert "Credential=MADE/" in store.last_headers["Authorization"]
    assert store.last_headers["x-amz-security-token"] == "t"


def test_a_profile_that_fails_is_named(profile):
    pytest.importorskip("boto3")
    profile("credential_process = false")
    with pytest.raises(OSError, match="the AWS profile 'work' gave no credentials"):
        open_store(parse_url("s3://models")).list()
