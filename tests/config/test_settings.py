import os

import pytest

from tensorgate.config.settings import Settings, read_settings
from tensorgate.errors import ConfigError


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("TENSORGATE_")]:
        monkeypatch.delenv(name)


def test_the_defaults_are_loopback_and_the_documented_limits():
    settings = read_settings()
    assert (settings.host, settings.http_port, settings.has_api_keys) == ("127.0.0.1", 8000, False)
    sizes = settings.max_body_size, settings.max_json_size, settings.max_held_size
    assert sizes == (256 << 20, 64 << 20, 2 << 30)
    assert (settings.max_queue_size, settings.timeout_s) == (1024, 60)


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("max_body_size", "10MiB", 10 << 20),
        ("max_body_size", "1 mb", 10**6),
        ("cors_origins", "http://a, http://b,", ["http://a", "http://b"]),
        ("log_level", "DEBUG", "debug"),
        ("access_log", "yes", True),
        ("workers", "", 1),
    ],
)
def test_variables(monkeypatch, name, text, value):
    monkeypatch.setenv(f"TENSORGATE_{name.upper()}", text)
    assert getattr(read_settings(), name) == value


def test_an_argument_wins_over_its_variable(monkeypatch):
    monkeypatch.setenv("TENSORGATE_WORKERS", "3")
    assert read_settings(workers=2).workers == 2


@pytest.mark.parametrize(
    ("given", "text"),
    [
        ({"worker": 2}, "did you mean 'workers'"),
        ({"timeout_s": 0}, "timeout_s: .* greater than 0"),
        ({"timeout_s": "nan"}, "timeout_s: "),
        ({"load_model": "a"}, "needs model_control_mode to be explicit"),
        ({"tls_key_file": "key.pem"}, "needs tls_cert_file"),
    ],
)
def test_a_wrong_setting_is_named(given, text):
    with pytest.raises(ConfigError, match=text):
        read_settings(**given)


def test_a_wrong_variable_is_named(monkeypatch):
    monkeypatch.setenv("TENSORGATE_HTTP_PORT", "eighty")
    with pytest.raises(ConfigError, match=r"TENSORGATE_HTTP_PORT: .*'eighty'"):
        read_settings()


def test_keys_are_never_shown():
    assert "hunter2" not in repr(read_settings(api_keys="hunter2", admin_keys=["hunter2"]))
    with pytest.raises(ConfigError) as refusal:
        read_settings(api_keys={"hunter2": 1})
    assert "hunter2" not in str(refusal.value)


def test_every_path_is_absolute_from_the_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORGATE_API_KEYS_FILE", "x")
    names = [name for name, x in Settings.model_fields.items() if "Path" in str(x.annotation)]
    settings = read_settings(**{name: "x" for name in names if name != "api_keys_file"})
    assert {getattr(settings, name) for name in names} == {tmp_path / "x"}
    assert read_settings(path="s3://a/b").path == "s3://a/b"


def test_recording_options_with_nothing_to_record_get_a_warning(serve):
    server = serve("--demo", "--record-fraction=0.5", "--record-max-size=1GiB")
    assert "record_fraction has no effect without record_requests" in server.log
    assert "record_max_size has no effect" in server.log
