"""The manifests in deploy/: their schemas, their agreement, and their command lines run."""

import re
import signal

import httpx
import pytest
import yaml

from tensorgate.config.settings import Settings
from tests.gates import Gate, outputs
from tests.runtimes.triton.composed import write_onnx_double
from tests.support import ROOT, Server, eventually


def read(name):
    documents = yaml.safe_load_all((ROOT / f"deploy/{name}.yaml").read_text("utf-8"))
    return {document["kind"]: document for document in documents}


PLAIN = read("kubernetes")
POD = PLAIN["Deployment"]["spec"]["template"]["spec"]
RUNTIME = read("kserve-runtime")["ClusterServingRuntime"]
EXAMPLE = read("kserve-example")["InferenceService"]
PREDICTOR = EXAMPLE["spec"]["predictor"]["model"]
NAME = EXAMPLE["metadata"]["name"]
(PLAIN_CONTAINER,) = POD["containers"]
(KSERVE_CONTAINER,) = RUNTIME["spec"]["containers"]
EACH_CONTAINER = pytest.mark.parametrize(
    "container", [PLAIN_CONTAINER, KSERVE_CONTAINER], ids=["plain", "kserve"]
)
UNLOAD_S, DEFAULT_GRACE_S = 10, 30


def flags(container):
    return dict(word[2:].split("=") for word in container["args"] if "=" in word)


def start(container, models, *more):
    """The container's command line, but for the folder and the address. `more` comes last."""
    in_their_place = {
        container["args"][1]: str(models),
        "--host=0.0.0.0": "--host=127.0.0.1",
        f"--http-port={flags(container)['http-port']}": "--http-port=0",
        f"--grpc-port={flags(container)['grpc-port']}": "--grpc-port=0",
    }
    assert in_their_place.keys() <= set(container["args"])
    words = [in_their_place.get(x, x).replace("{{.Name}}", NAME) for x in container["args"]]
    return Server(models.parent, *more, command=words)


def probe(server, container, kind):
    return server.http.get(container[f"{kind}Probe"]["httpGet"]["path"]).status_code


@pytest.mark.heavy
@pytest.mark.parametrize("version", ["1.30", "1.36"])
def test_they_fit_kubernetes_schemas(version):
    from kubernetes_validate import ValidationError, validate

    # No package carries KServe's own schemas, but most of a runtime is part of a pod.
    parts = {key: RUNTIME["spec"][key] for key in ("containers", "volumes")}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": NAME}, "spec": parts}
    for document in [*PLAIN.values(), pod]:
        assert validate(document, version, strict=True) == version
    with pytest.raises(ValidationError, match="volums"):
        validate(pod | {"spec": parts | {"volums": []}}, version, strict=True)


def test_the_plain_objects_find_each_other():
    deployment = PLAIN["Deployment"]
    labels = deployment["spec"]["template"]["metadata"]["labels"]
    assert PLAIN["Service"]["spec"]["selector"] == labels
    assert PLAIN["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"] == labels
    target = PLAIN["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]
    assert target["name"] == deployment["metadata"]["name"]
    ports = {x["name"]: x["containerPort"] for x in PLAIN_CONTAINER["ports"]}
    assert ports == {x: int(flags(PLAIN_CONTAINER)[f"{x}-port"]) for x in ("http", "grpc")}
    assert [x["targetPort"] for x in PLAIN["Service"]["spec"]["ports"]] == list(ports)
    probes = [value for key, value in PLAIN_CONTAINER.items() if key.endswith("Probe")]
    assert [x["httpGet"]["port"] for x in probes] == ["http"] * 3
    assert PLAIN_CONTAINER["args"][1] in [x["mountPath"] for x in PLAIN_CONTAINER["volumeMounts"]]


def test_keda_can_take_the_autoscalers_place():
    scaler, usual = read("keda")["ScaledObject"]["spec"], PLAIN["HorizontalPodAutoscaler"]["spec"]
    name = PLAIN["Deployment"]["metadata"]["name"]
    assert scaler["scaleTargetRef"]["name"] == name
    assert scaler["minReplicaCount"] == usual["minReplicas"]
    assert scaler["maxReplicaCount"] == usual["maxReplicas"]
    queue, cpu = (trigger["metadata"] for trigger in scaler["triggers"])
    assert {type(value) for value in (*queue.values(), *cpu.values())} == {str}
    assert set(re.findall(r'pod=~"(.*?)"', queue["query"])) == {f"{name}-.*"}
    assert int(cpu["value"]) == usual["metrics"][0]["resource"]["target"]["averageUtilization"]
    assert int(queue["threshold"]) < Settings.model_fields["max_queue_size"].default


def test_the_runtime_is_what_kserve_expects():
    assert KSERVE_CONTAINER["name"] == "kserve-container"
    assert KSERVE_CONTAINER["args"][1] == "/mnt/models"
    ports = [KSERVE_CONTAINER[f"{x}Probe"]["httpGet"]["port"] for x in ("readiness", "liveness")]
    assert {*ports, int(flags(KSERVE_CONTAINER)["http-port"])} == {8080}
    assert PREDICTOR["runtime"] == RUNTIME["metadata"]["name"]
    assert PREDICTOR["protocolVersion"] in RUNTIME["spec"]["protocolVersions"]
    formats = [x["name"] for x in RUNTIME["spec"]["supportedModelFormats"]]
    assert PREDICTOR["modelFormat"]["name"] in formats


@EACH_CONTAINER
def test_the_image_fits(container):
    dockerfile = (ROOT / "Dockerfile").read_text("utf-8")
    assert 'ENTRYPOINT ["tensorgate"]' in dockerfile
    assert container["securityContext"]["runAsNonRoot"]
    assert int(re.search(r"^USER (.*)", dockerfile, re.MULTILINE)[1]) > 0
    writable = [x["mountPath"] for x in container["volumeMounts"] if not x.get("readOnly")]
    assert writable == re.findall(r" HOME=(\S+)", dockerfile)


@EACH_CONTAINER
def test_shutdown_fits_in_the_grace_period(container):
    given = flags(container)
    in_flight_s = given.get(
        "shutdown-timeout-s", Settings.model_fields["shutdown_timeout_s"].default
    )
    grace_s = DEFAULT_GRACE_S
    if container is PLAIN_CONTAINER:
        grace_s = POD["terminationGracePeriodSeconds"]
    assert float(given["drain-delay-s"]) + float(in_flight_s) + UNLOAD_S < grace_s


@pytest.fixture
def pod():
    """Starts a container's command line. It is killed at the end, which skips the drain delay."""
    servers = []

    def run(*arguments):
        servers.append(start(*arguments))
        return servers[-1].wait_until_listening()

    yield run
    for server in servers:
        server.process.kill()
        server.stop()


@EACH_CONTAINER
def test_the_probes_follow_a_pods_life(container, repository, pod):
    (gate := Gate(repository, NAME)).write()
    with gate.marker("hold-load"):
        server = pod(container, repository)
        eventually(lambda: gate.events("loading"), "the load to begin")
        assert probe(server, container, "liveness") == 200
        assert probe(server, container, "readiness") == 503
    eventually(lambda: probe(server, container, "readiness") == 200, "readiness")
    server.process.send_signal(signal.SIGTERM)
    eventually(lambda: probe(server, container, "readiness") == 503, "the drain")
    latecomer = f"{server.url}/v1/models/{NAME}:predict"
    assert outputs(httpx.post(latecomer, json={"inputs": {"x": [3]}}, trust_env=False))["y"] == [3]


@pytest.mark.parametrize(
    ("files", "versions"),
    [
        (["model.onnx"], {NAME: "1"}),
        (["Churn final (2).onnx", "lost+found/", "README.md"], {NAME: "1"}),
        (["1/model.onnx", "12/exported.onnx"], {NAME: "12"}),
        (["exported/3/model.onnx"], {NAME: "3"}),
        (["a/1/model.onnx", "b/2/model.onnx"], {"a": "1", "b": "2"}),
    ],
    ids=["one model", "any name", "versions", "a repository of one", "a repository"],
)
def test_what_kserve_puts_in_the_folder_is_served(files, versions, tmp_path, repository, pod):
    write_onnx_double(tmp_path, "double")
    for name in files:
        (repository / name.rpartition("/")[0]).mkdir(parents=True, exist_ok=True)
        if not name.endswith("/"):
            (repository / name).write_bytes((tmp_path / "double/1/model.onnx").read_bytes())
    server = pod(KSERVE_CONTAINER, repository, *PREDICTOR["args"])
    eventually(lambda: probe(server, KSERVE_CONTAINER, "readiness") == 200, "readiness")

    assert server.http.get("/v1/models").json() == {"models": list(versions)}
    x = {"name": "x", "datatype": "INT64", "shape": [1], "data": [4]}
    for name, version in versions.items():
        assert server.http.get(f"/v1/models/{name}").json()["ready"] is True
        assert server.predict(name, instances=[4]).json() == {"predictions": [8]}
        reply = server.infer(name, inputs=[x])
        assert (reply.json()["model_version"], outputs(reply)) == (version, {"y": [8]})
