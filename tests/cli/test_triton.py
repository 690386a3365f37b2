"""`tensorgate triton` takes the flags of `tritonserver`."""

import os
import shutil

import pytest
from click.testing import CliRunner

from tensorgate.cli.launch import Launch
from tensorgate.cli.main import main
from tensorgate.cli.triton import _translate, command
from tests.runtimes.triton.folders import COMMAND, write_python
from tests.support import PATIENCE_S, eventually


@pytest.fixture
def settings_for(monkeypatch):
    """What the flags come to, with no server started."""
    for name in [name for name in os.environ if name.startswith("TENSORGATE_")]:
        monkeypatch.delenv(name)
    made = []
    monkeypatch.setattr("tensorgate.cli.launch.run", lambda x, _: made.append(x.settings()))

    def settings_for(flags):
        result = CliRunner().invoke(main, ["triton", *flags.split()], catch_exceptions=False)
        return made.pop().model_dump() if made else result.output

    return settings_for


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {"host": "0.0.0.0", "http_port": 8000, "metrics_port": 8002, "poll_interval_s": 15}),
        ("", {"model_control_mode": "none", "exit_on_error": True, "strict_readiness": True}),
        ("--http-port 9 --http-address=::1", {"http_port": 9, "host": "::1"}),
        ("--metrics-port=9 --metrics-address ::1", {"metrics_port": 9, "metrics_host": "::1"}),
        ("--allow-metrics false --metrics-port=9", {"metrics_port": None}),
        ("--exit-on-error=0", {"exit_on_error": False}),
        ("--strict-readiness=False", {"strict_readiness": False}),
        ("--exit-timeout-secs=5", {"shutdown_timeout_s": 5}),
        ("--exit-timeout-secs=0", {"shutdown_timeout_s": 0.001}),
        ("--log-verbose=1 --log-format=ISO8601", {"log_level": "debug", "log_format": "plain"}),
        ("--log-verbose 0", {"log_level": "info"}),
        ("--model-control=explicit --repository-poll-secs=0", {"model_control_mode": "explicit"}),
        ("--model-control-mode=POLL --repository-poll-secs=0", {"model_control_mode": "none"}),
        ("--model-control-mode=POLL --repository-poll-secs=3", {"poll_interval_s": 3}),
        (
            "--model-control-mode explicit --load-model=a --load-model b",
            {"model_control_mode": "explicit", "load_model": ["a", "b"]},
        ),
        ("--grpc-port 8001 --workers 2", {"workers": 2, "grpc_optional": False}),
        ("", {"grpc_port": 8001, "grpc_optional": True, "grpc_raw_replies": True}),
        ("--allow-grpc=false --grpc-port=9 --grpc-restricted-protocol=x", {"grpc_port": None}),
        ("--grpc-restricted-protocol=inference:key=value", {"grpc_port": None, "allow_http": True}),
        ("--allow-http=false --grpc-address=::1", {"allow_http": False, "grpc_host": "::1"}),
        ("--allow-client-shm=true", {"allow_shared_memory": True}),
        ("--grpc-server-cert=c --grpc-root-cert=r", {"grpc_tls_cert": None}),
        (
            "--grpc-keepalive-time=5 --grpc-keepalive-permit-without-calls=true "
            "--grpc-max-connection-age=0 --grpc-infer-response-compression-level=high "
            "--grpc-options=a=b",
            {
                "grpc_options": [
                    "grpc.keepalive_time_ms=5",
                    "grpc.keepalive_permit_without_calls=1",
                    "grpc.default_compression_level=3",
                    "a=b",
                ]
            },
        ),
    ],
)
def test_flags(settings_for, flags, expected):
    settings = settings_for(flags)
    assert {name: settings[name] for name in expected} == expected


def test_the_environment_comes_between_flags_and_defaults(settings_for, monkeypatch):
    monkeypatch.setenv("TENSORGATE_HOST", "127.0.0.1")
    assert settings_for("")["host"] == "127.0.0.1"
    assert settings_for("--http-address=::1")["host"] == "::1"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--allow-http=false --allow-grpc=false", "nothing to answer"),
        ("--grpc-restricted-protocol=inference:key=value --grpc-port=9", "--admin-keys-file"),
        ("--grpc-restricted-protocol=inference:key=value --grpc-socket=s", "--admin-keys-file"),
        ("--grpc-restricted-protocol=inference:key=value --allow-http=0", "--admin-keys-file"),
        ("--grpc-use-ssl=1 --grpc-server-key=k", "needs --grpc-server-cert"),
        ("--grpc-use-ssl-mutual --grpc-server-key=k --grpc-server-cert=c", "--grpc-root-cert"),
        ("--grpc-header-forward-pattern=(", "regular expression"),
        ("--load-model=a", "explicit"),
        ("--http-restricted-api=model-repository:key=value", "--admin-keys-file"),
        ("--model-config-name=big", "not supported"),
        ("--model-control-mode=on-demand --repository-poll-secs=0", "always polls"),
    ],
)
def test_refused_flags(settings_for, flags, words):
    assert words in settings_for(flags)


@pytest.fixture
def triton(serve, repository):
    def start(*flags, **options):
        return serve(f"--model-repository={repository}", *flags, command=COMMAND, **options)

    return start


def test_several_repositories_and_notices(triton, repository, tmp_path):
    write_python(repository, "a")
    write_python(tmp_path / "more", "b", config="optimization { eager_batching: true }")
    flags = (
        "--grpc-root-cert=r",
        "--strict-model-config=false",
        "--workers=2",
        "--allow-metrics=false",
    )
    server = triton("--model-repository", tmp_path / "more", *flags)
    index = server.http.post("/v2/repository/index").json()
    assert [(row["name"], row["state"]) for row in index] == [("a", "READY"), ("b", "READY")]
    assert server.log.count("--grpc-root-cert has no effect without") == 1
    assert server.log.count("config.pbtxt:2:16: eager_batching has no effect") == 1
    assert "--strict-model-config has no meaning here" in server.log
    assert "metrics are also" not in server.log


@pytest.mark.parametrize(
    ("flags", "size", "warning"),
    [
        ({"cache-config": ("local,size=4096",)}, 4096, "in Triton they share it"),
        ({"response-cache-byte-size": "0"}, 0, ""),
        ({"cache-config": ("redis,password=secret",)}, 64 << 20, "redis,password has no meaning"),
    ],
)
def test_the_cache_flags(flags, size, warning):
    _translate(flags, launch := Launch({}))
    assert launch.settings().response_cache_size == size
    assert [warning in x and "secret" not in x for x in launch.warnings] == [True] * bool(warning)


def test_one_failed_model_ends_the_server(triton, repository, tmp_path):
    for folder, name in ((repository, "good"), (repository, "twin"), (tmp_path / "more", "twin")):
        write_python(folder, name)
    server = triton(f"--model-store={tmp_path / 'more'}", ready=False)
    assert server.process.wait(PATIENCE_S) == 1
    assert "have the same name" in server.log


@pytest.mark.parametrize(("strict", "status"), [("true", 503), ("false", 200)])
def test_readiness_with_a_failed_model(triton, repository, strict, status):
    write_python(repository, "good")
    write_python(repository, "bad", config="nonsense: 1")
    server = triton("--exit-on-error=false", f"--strict-readiness={strict}", "--allow-grpc=false")
    assert server.http.get("/v2/health/ready").status_code == status
    assert server.predict("good", inputs=[1]).json() == {"outputs": [2]}
    assert "gRPC" not in server.log


def test_polling_starts_from_an_empty_repository(triton, repository, tmp_path):
    server = triton("--model-control-mode=poll", "--repository-poll-secs=0.05")
    assert server.http.get("/v2/health/ready").status_code == 200
    write_python(tmp_path, "late").rename(repository / "late")
    eventually(lambda: server.predict("late", inputs=[1]).status_code == 200)
    shutil.rmtree(repository / "late")
    eventually(lambda: server.predict("late", inputs=[1]).status_code == 404)


@pytest.mark.parametrize(
    ("flags", "words"),
    [([], "give --model-repository"), (["--model-repository=no/such"], "a folder or a URL")],
)
def test_a_repository_is_needed(serve, flags, words):
    server = serve(*flags, command=COMMAND, ready=False)
    assert server.process.wait(PATIENCE_S) == 1
    assert words in server.log


def test_a_flag_may_be_abbreviated_as_in_triton():
    given = ["--model-repo=a", "--model-control", "explicit", "--model=b", "--threads", "2"]
    values = command.make_context("triton", given).params
    assert values["their_model_repository"] == ("a",)
    assert (values["model_control_mode"], values["threads"]) == ("explicit", "2")
    assert values["ignored"] == ("--model=b",)
