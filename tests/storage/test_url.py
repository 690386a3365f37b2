import os
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorgate
from tensorgate.config.settings import read_settings
from tensorgate.errors import ConfigError
from tensorgate.storage.url import is_plain_key, parse_url

PIECES = ["a", "b:1", ".", "..", "/", "@", ":", "%2F", "https://", "\0", "\n", "é", "\ud800", "\\"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("s3://b", {"container": "b", "path": "", "endpoint": ""}),
        ("S3://b.c//m/1/", {"container": "b.c", "path": "m/1"}),
        ("s3://b/t=12:00/me@x", {"container": "b", "path": "t=12:00/me@x"}),
        ("s3://minio:9000/b/m", {"endpoint": "minio:9000", "container": "b", "path": "m"}),
        ("s3://https://h:443/b", {"endpoint": "https://h:443", "container": "b"}),
        ("s3://[::1]:9000/b", {"endpoint": "[::1]:9000", "container": "b"}),
        ("as://account/c/m", {"account": "account", "container": "c", "path": "m"}),
        ("hf://o/n.1", {"container": "o/n.1", "revision": "", "path": ""}),
        ("hf://o/n@dev%2Fx/onnx/a.onnx", {"revision": "dev/x", "path": "onnx/a.onnx"}),
    ],
)
def test_forms(text, expected):
    url = parse_url(text)
    assert {name: getattr(url, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("ftp://host/m", "only from s3://, gs://, az://"),
        ("https://huggingface.co/o/n.1/tree/main", r"write hf://o/n\.1$"),
        ("s3://", "expected s3://BUCKET/PATH"),
        ("s3://minio:9000", "s3://HOST:PORT/BUCKET"),
        ("hf://gpt2", "hf://OWNER/NAME"),
        ("gs://b/../m", r"no \. or \.\."),
        ("s3://key:hunter2@b/m", "^(?!.*hunter2).*credentials go in the environment"),
    ],
)
def test_mistakes(text, words):
    with pytest.raises(ConfigError, match=words):
        parse_url(text)


@given(st.sampled_from(["s3", "gs", "az", "as", "hf"]), TEXTS)
def test_any_text_is_refused_or_reads_back_the_same(scheme, text):
    try:
        url = parse_url(f"{scheme}://{text}")
    except ConfigError:
        return
    assert parse_url(str(url)) == url


@given(TEXTS)
def test_a_plain_key_stays_below_its_folder(key):
    if is_plain_key(key):
        assert os.path.normpath(Path("/cache", key)).encode() == f"/cache/{key}".encode()


def test_a_url_stays_text_and_a_path_becomes_one(monkeypatch):
    monkeypatch.setenv("TENSORGATE_PATH", "s3://https://host:1/b")
    assert read_settings().path == "s3://https://host:1/b"
    assert read_settings(path="a:b/s3://c").path == Path("a:b/s3:/c").absolute()


@pytest.mark.parametrize(
    ("url", "library"), [("s3://b", "obstore"), ("hf://o/n", "huggingface_hub")]
)
def test_a_missing_extra_gives_the_install_command(monkeypatch, url, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ConfigError, match=rf"needs {library}.*pip install '\.\[storage\]'"):
        tensorgate.create_app(url)


@pytest.mark.heavy
def test_a_cache_that_cannot_be_made_names_its_setting(store, cache):
    cache.touch()
    with pytest.raises(ConfigError, match=f"cannot keep downloads in {cache}.*--cache-dir"):
        tensorgate.create_app("s3://models")
