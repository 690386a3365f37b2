"""The autoscaler's and the dashboard's queries, run by a real Prometheus that scrapes a server."""

import contextlib
import json
import math
import shutil
import subprocess

import httpx
import pytest
import yaml

from tests.gates import HOLD, Gate, infer_later, metric, predict_later
from tests.storage.s3_server import free_ports
from tests.support import ROOT, Server, eventually, write_model

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not shutil.which("prometheus"), reason="prometheus is not installed"),
]

SCALER = yaml.safe_load((ROOT / "deploy/keda.yaml").read_text("utf-8"))
QUEUE_QUERY = SCALER["spec"]["triggers"][0]["metadata"]["query"]
DASHBOARD = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text("utf-8"))
ROLLOUT = """
labels = { stable = 1, canary = 2, next = 3 }
traffic = { stable = 50, canary = 50 }
shadow = "next"
"""
SCALE = """
class Scale(Model):
    inputs = [TensorSpec("x", "INT64", [-1])]
    outputs = [TensorSpec("y", "INT64", [-1])]

    def predict(self, inputs):
        if inputs["x"][0] < 0 and self.path.name == "2":
            raise RuntimeError("the canary fails")
        return dict(y=inputs["x"])
"""


@contextlib.contextmanager
def prometheus(folder, port):
    """It scrapes `port` as two of our pods and one elsewhere. Yields a function for queries."""
    pods = [("default", "tensorgate-a"), ("default", "tensorgate-b"), ("other", "tensorgate-c")]
    targets = [
        {"targets": [f"127.0.0.1:{port}"], "labels": {"namespace": namespace, "pod": pod}}
        for namespace, pod in pods
    ]
    job = {"job_name": "pods", "scrape_interval": "500ms", "static_configs": targets}
    (folder / "prometheus.yml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
    log, address = folder / "prometheus.log", f"127.0.0.1:{free_ports(1)[0]}"
    with log.open("wb") as output:
        process = subprocess.Popen(
            ["prometheus", "--config.file=prometheus.yml", f"--web.listen-address={address}"],
            cwd=folder,
            stdout=output,
            stderr=output,
        )

    def query(text):
        url = f"http://{address}/api/v1/query"
        reply = httpx.get(url, params={"query": text}, trust_env=False)
        assert reply.status_code == 200, reply.text
        rows = reply.json()["data"]["result"]
        found = {tuple(row["metric"].values()): float(row["value"][1]) for row in rows}
        return {labels: value for labels, value in found.items() if not math.isnan(value)}

    try:
        eventually(lambda: process.poll() is not None or "is ready" in log.read_text())
        assert process.poll() is None, log.read_text()
        yield query
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prometheus")
    models = folder / "models"
    for version in (1, 2, 3):
        write_model(models, "rollout", SCALE, version, ROLLOUT)
    write_model(models, "cached", SCALE, config="[cache]")
    (gate := Gate(models, "gated")).write()
    flags = "--workers=2", "--model-control-mode=on-demand", f"--log-predictions={folder}/log"
    with Server(folder, models, *flags) as server, prometheus(folder, server.port) as query:
        yield server, gate, query


def test_the_autoscalers_query_counts_what_waits_in_every_worker_and_pod(site):
    server, gate, query = site
    brief = QUEUE_QUERY.replace("[1m:5s]", "[1s:250ms]")
    eventually(lambda: query(QUEUE_QUERY) == {(): 0}, "0 from idle pods")
    assert query("tensorgate_queue_depth") == {}  # No model is loaded yet.
    assert query(QUEUE_QUERY.replace("default", "unscraped")) == {}

    with gate.marker("hold"):
        requests = []
        while len(gate.calls()) < 2 or len(requests) < 8:  # Until both workers are busy.
            requests.append(infer_later(server, "gated", [HOLD]))
            eventually(lambda: metric(server, "queue_depth") + len(gate.calls()) == len(requests))
        in_two_pods = 2 * (len(requests) - 2)
        eventually(lambda: query(brief) == {(): in_two_pods}, "the queues' depth")
    assert {request.reply().status_code for request in requests} == {200}
    eventually(lambda: query(brief) == {(): 0}, "the queues to empty")


def test_every_panel_has_data(site):
    server, _, query = site

    def run(expression):
        return query(expression.replace("$model", ".*").replace("$__rate_interval", "1m"))

    def all_have_data():
        for model, x in (("rollout", 1), ("rollout", -1), ("cached", 1)):
            predict_later(server, model, [x]).reply()
        return all(run(x["expr"]) for panel in DASHBOARD["panels"] for x in panel["targets"])

    def shown(title):
        (panel,) = (x for x in DASHBOARD["panels"] if x["title"].startswith(title))
        return {k: v for k, v in run(panel["targets"][0]["expr"]).items() if "gated" not in k}

    eventually(lambda: all_have_data() and shown("Failed requests").get(("rollout", "2")))
    eventually(lambda: all_have_data() and ("rollout", "1") in shown("Failed requests"))
    assert shown("Failed requests")["rollout", "1"] == 0
    shares = shown("Share of requests")
    assert shares["cached", "1"] == 1
    assert shares["rollout", "1"] + shares["rollout", "2"] == pytest.approx(1)
    # It differs where the canary has failed.
    eventually(lambda: all_have_data() and 0 < shown("Shadow: same")["rollout", "3"] < 1)
    assert shown("Cache hits").keys() == {("cached",)}
