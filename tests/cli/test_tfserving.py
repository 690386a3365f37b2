"""`tensorgate tfserving`, with Python models under its base paths so that it starts quickly."""

import socket
import threading
from contextlib import contextmanager

import httpx
import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from tensorgate.cli.main import main
from tests.support import eventually, write_model

TFSERVING = ("tfserving", "--http-port=0")
SAYS_ITS_VERSION = """
class Version(Model):
    inputs = [TensorSpec("x", "INT32", [-1])]
    outputs = [TensorSpec("y", "INT32", [-1])]

    def predict(self, inputs):
        return {"y": inputs["x"] * 0 + int(self.path.name)}
"""


def write_config(file, *models):
    text = "".join(f"config {{ {model} }}\n" for model in models)
    file.with_suffix(".new").write_text(f"model_config_list {{\n{text}}}\n")
    file.with_suffix(".new").rename(file)


def answer(server, path):
    reply = server.predict(path, instances=[0])
    return reply.json()["predictions"][0] if reply.is_success else reply.status_code


def test_the_images_variables_and_flags(repository, serve):
    write_model(repository, "ranker", SAYS_ITS_VERSION, version="00000012")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = serve(
        *("--port=8500", "--rest_api_port=1", f"--rest_api_port={port}", "--grpc_max_threads=4"),
        *("--enable_batching=false", "--rest_api_enable_cors_support", "--port=0", "--novel"),
        command=["tfserving"],
        env={"MODEL_NAME": "ranker", "MODEL_BASE_PATH": str(repository)},
    )
    assert (server.port, answer(server, "ranker")) == (port, 12)
    reply = server.http.get("/v1/models/ranker", headers={"origin": "http://example.test"})
    assert reply.headers["access-control-allow-origin"] == "*"
    assert [
        line.split(" WARNING ")[1] for line in server.log.splitlines() if "WARNING" in line
    ] == [
        "--grpc_max_threads has no meaning here: requests share one event loop; for more cores, "
        "use --workers",
        "--novel has no meaning here",
    ]


def test_a_default_grpc_port_that_cannot_be_guarded_stays_closed(repository, serve):
    write_model(repository, "ranker", SAYS_ITS_VERSION, version="3")
    flags = f"--model_base_path={repository / 'ranker'}", "--use_alts_credentials"
    server = serve(*flags, command=TFSERVING, env={"TENSORGATE_GRPC_PORT": ""})
    assert answer(server, "default") == 3
    assert "gRPC is not served, because --use_alts_credentials" in server.log
    assert "gRPC is on" not in server.log


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        (["--model_base_path=m", "--port=0"], "", "nothing to answer"),
        (["--use_alts_credentials"], "", "--use_alts_credentials is not supported"),
        (["--use_alts_credentials", "--rest_api_port=1", "--port=2"], "", "Error: --use_alts"),
        (["--ssl_config_file=f"], "server_cert: 'cert.pem'", "server_cert must hold PEM text"),
        (["--rest_api_port=1"], "", "give --model_base_path"),
        (["--rest_api_port=1", "--batching_parameters_file=f"], "", "needs --enable_batching"),
        (["--rest_api_port=1", "--model_config_file=absent"], "", "absent: No such file"),
        (["--rest_api_port=1", "--model_config_file=f"], "", "f:1:1: expected model_config_list"),
        (
            ["--rest_api_port=1", "--model_config_file=f"],
            "model_config_list {\n config { name: 'a' basepath: '/a' } }",
            "f:2:21: unknown field 'basepath' (did you mean 'base_path'?)",
        ),
        (
            ["--rest_api_port=1", "--model_config_file=f"],
            "model_config_list { config [{name: 'a' base_path: '/a'},\n{name: 'a'}] }",
            "f:2:2: each model needs a name of its own",
        ),
        (
            ["--rest_api_port=1", "--model_config_file=f"],
            "model_config_list { config { name: 'a' base_path: '/a'\nversion_labels {key: 'x' "
            "value: 9} model_version_policy { specific { versions: 1 } } } }",
            "f:2:1: label 'x' names version 9",
        ),
        (
            ["--rest_api_port=1", "--enable_batching", "--batching_parameters_file=f"],
            "max_batch_size: 8",
            "f:1:17: max_batch_size takes a block such as { value: ... }",
        ),
    ],
)
def test_a_wrong_start_says_why(flags, text, message, tmp_path, serve):
    (tmp_path / "f").write_text(text)
    flags = [flag.replace("=f", f"={tmp_path}/f") for flag in flags]
    server = serve(*flags, command=["tfserving"], ready=False)
    assert server.process.wait(60) == 1
    assert message in server.log


def test_version_prints_ours():
    assert ", version " in CliRunner().invoke(main, ["tfserving", "--version"]).output


@contextmanager
def traffic(server, *paths):
    """Yield what each path has answered so far, under continuous load."""
    seen = {path: set() for path in paths}
    stop = threading.Event()

    def send(path):
        with httpx.Client(base_url=server.url, timeout=40, trust_env=False) as client:
            while not stop.is_set():
                try:
                    reply = client.post(f"/v1/models/{path}:predict", json={"instances": [0]})
                    seen[path].add(reply.json().get("predictions", [reply.text])[0])
                except httpx.HTTPError as error:
                    seen[path].add(repr(error))

    threads = [threading.Thread(target=send, args=[path]) for path in paths * 2]
    for thread in threads:
        thread.start()
    try:
        yield seen
    finally:
        stop.set()
        for thread in threads:
            thread.join()


@pytest.mark.parametrize("workers", [1, 2])
def test_a_new_version_and_a_moved_label_fail_no_request(workers, tmp_path, repository, serve):
    def entry(version):
        return (
            f"name: 'm' base_path: '{repository}/m' version_labels {{key: 'live' value: {version}}}"
        )

    write_model(repository, "m", SAYS_ITS_VERSION)
    write_config(config := tmp_path / "models.config", entry(1))
    server = serve(
        *(f"--model_config_file={config}", "--model_config_file_poll_wait_seconds=1"),
        *(f"--workers={workers}", "--poll-interval-s=0.05"),
        command=TFSERVING,
    )
    with traffic(server, "m", "m/labels/live") as seen:
        eventually(lambda: all(seen.values()))
        write_model(repository, "m", SAYS_ITS_VERSION, version=2)
        eventually(lambda: 2 in seen["m"])
        assert answer(server, "m/labels/live") == 1
        write_config(config, entry(2))
        eventually(lambda: 2 in seen["m/labels/live"])
        server.wait_for_log("unloaded 'm' version 1")
    assert seen == {"m": {1, 2}, "m/labels/live": {1, 2}}

    def states():
        rows = server.http.get("/v1/models/m").json()["model_version_status"]
        return [(row["version"], row["state"]) for row in rows]

    eventually(lambda: states() == [("2", "AVAILABLE"), ("1", "END")])
    assert answer(server, "m/versions/1") == 404


def test_a_reread_replaces_the_models_unless_it_is_wrong(tmp_path, repository, serve):
    for name, version in [("a", 1), ("a", 2), ("a", 3), ("b", 1)]:
        write_model(repository, name, SAYS_ITS_VERSION, version)
    policy = "model_version_policy { specific { versions: [1, 2] } }"
    write_config(config := tmp_path / "models.config", f"name: 'a' base_path: 'models/a' {policy}")
    server = serve(
        *(f"--model_config_file={config}", "--model_config_file_poll_wait_seconds=1"),
        "--poll-interval-s=0.05",
        command=TFSERVING,
    )
    assert [answer(server, x) for x in ("a", "a/versions/1", "a/versions/3")] == [2, 1, 404]
    write_config(config, "name: 'b' base_path: models/b")
    server.wait_for_log(r"models.config:2:37: expected a field")
    assert answer(server, "a") == 2
    for mistyped, reason in [("absent", "does not exist"), ("models", "one level too deep")]:
        write_config(config, f"name: 'a' base_path: '{mistyped}'")
        eventually(lambda reason=reason: reason in server.http.get("/v1/models/a").text)
        assert answer(server, "a") == 2
    write_config(config, "name: 'b' base_path: 'models/b'")
    eventually(lambda: (answer(server, "a"), answer(server, "b")) == (404, 1))


def test_a_base_path_is_waited_for_and_a_failed_load_is_retried(tmp_path, repository, serve):
    server = serve(
        *(f"--model_base_path={repository}/m", "--load_retry_interval_micros=1000"),
        *("--strict-readiness", "--max_num_load_retries=2", "--poll-interval-s=0.05"),
        command=TFSERVING,
    )
    assert server.http.get("/v2/health/ready").status_code == 503
    assert "m does not exist" in server.predict("default", instances=[0]).json()["error"]
    fails_twice = f"""
    def load(self):
        with open("{tmp_path}/tries", "a") as tries:
            tries.write("x")
            assert tries.tell() > 2
    """
    write_model(repository, "m", SAYS_ITS_VERSION + fails_twice)
    eventually(lambda: answer(server, "default") == 1)
    assert (tmp_path / "tries").read_text() == "xxx"


def test_batching_monitoring_and_our_keys(tmp_path, repository, serve):
    write_model(repository, "m", SAYS_ITS_VERSION)
    (tmp_path / "batching").write_text("max_batch_size {value: 2}\nallowed_batch_sizes: [1, 2]")
    (tmp_path / "monitoring").write_text("prometheus_config { enable: true }")
    server = serve(
        *("--model_name=m", f"--model_base_path={repository}/m", "--enable_batching=true"),
        f"--batching_parameters_file={tmp_path}/batching",
        f"--monitoring_config_file={tmp_path}/monitoring",
        command=TFSERVING,
        env={"TENSORGATE_API_KEYS": "secret"},
    )
    assert "batching:2:1: allowed_batch_sizes has no meaning here" in server.log
    assert server.http.get("/monitoring/prometheus/metrics").status_code == 401
    server.http.headers["authorization"] = "Bearer secret"
    assert server.predict("m", instances=[0, 0]).is_success
    refused = server.predict("m", instances=[0, 0, 0])
    assert (refused.status_code, "3 rows" in refused.text) == (400, True)
    assert answer(server, "invented") == 404

    text = server.http.get("/monitoring/prometheus/metrics").text
    lines = {line for line in text.splitlines() if line.startswith(":tensorflow:serving:")}
    assert {line.removeprefix(":tensorflow:serving:") for line in lines} >= {
        'request_count{model_name="m",status="OK"} 1',
        'request_count{model_name="m",status="INVALID_ARGUMENT"} 1',
        'request_count{model_name="",status="NOT_FOUND"} 1',
        'request_latency_count{API="predict",entrypoint="REST",model_name="m"} 1',
        'runtime_latency_count{API="Predict",model_name="m",runtime="TF1"} 1',
    }
    assert list(text_string_to_metric_families(text))
