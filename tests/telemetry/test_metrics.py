import itertools
import json
import re

import pytest
from fastapi.testclient import TestClient

from tensorgate import create_app
from tensorgate.engine import leases
from tensorgate.lifecycle import on_demand
from tensorgate.telemetry import metrics
from tensorgate.telemetry.metrics import SECONDS, VERSION_REQUESTS, ModelMetrics
from tests.http.fixtures import ECHO, INFER, PREDICT, RAISES, ROWS, TENSORS, samples, total
from tests.support import ROOT, write_model


@pytest.fixture
def client(repository):
    write_model(repository, "echo", ECHO)
    write_model(repository, "raises", RAISES)
    with TestClient(create_app(repository)) as client:
        yield client


def test_each_inference_request_counts_once(client):
    client.post(PREDICT, json=ROWS)
    client.post("/v1/models/echo:PREDICT", json={"instances": [1, 2, 3]})
    client.post(INFER, json=TENSORS)
    client.post(INFER, json=ROWS)
    client.post("/v1/models/raises:predict", json={"instances": ["a"]})
    client.post("/v1/models:predict", json=ROWS)
    client.get("/v2/models/echo")
    counts = samples(client, "tensorgate_requests_total")
    assert {tuple(sample.labels.values()): sample.value for sample in counts} == {
        ("echo", "tfserving", "200"): 2,
        ("echo", "v2", "200"): 1,
        ("echo", "v2", "400"): 1,
        ("raises", "tfserving", "500"): 1,
        ("", "tfserving", "400"): 1,
    }
    for stage, count in [("request", 4), ("queue", 3), ("model", 3), ("codec", 3)]:
        name = f"tensorgate_{stage}_seconds"
        assert total(client, f"{name}_count", model="echo") == count
        assert total(client, f"{name}_bucket", model="echo", le="+Inf") == count
    assert total(client, "tensorgate_batch_rows_sum", model="echo") == 5
    assert total(client, "tensorgate_version_state", model="echo", state="serving") == 1


def test_clients_cannot_create_label_values(client):
    for path in (
        "/v1/models/invented:predict",
        "/v1/models/echo/labels/invented:predict",
        "/v2/models/invented/infer",
        "/v2/models/echo/versions/invented/infer",
        "/v2/models/echo/versions/987/infer",
    ):
        assert client.post(path, json=ROWS).is_client_error
    assert total(client, "tensorgate_requests_total") == 5
    assert not re.search('invented|"987"', client.get("/metrics").text)


def test_the_load_routes_create_no_label_values_either(repository):
    with TestClient(create_app(repository, model_control_mode="explicit")) as client:
        assert client.post("/v2/repository/models/invented/load").status_code == 404
        assert client.post("/v2/repository/models/invented/unload").status_code == 200
        assert "invented" not in client.get("/metrics").text


def test_the_dashboard_and_the_docs_match_the_series():
    """tests/deploy/test_prometheus.py runs the queries."""
    values = [x for module in (metrics, on_demand, leases) for x in vars(module).values()]
    ours = {x.name: x for x in values if isinstance(x, metrics.Series)}
    dashboard = json.loads((ROOT / "deploy/grafana-dashboard.json").read_text("utf-8"))
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    for target in targets:
        query = target["expr"]
        grouped = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= set(grouped)
        for name in re.findall(r"(tensorgate_\w+?)(?:_bucket|_sum|_count)?\b", query):
            assert {*grouped, *re.findall(r"(\w+)(?:=|!=)", query)} <= {*ours[name].labels, "le"}
    for name in ours.keys() - {metrics.FAST_REQUESTS.name}:
        assert any(name in target["expr"] for target in targets), name
    page = (ROOT / "docs/observability.md").read_text("utf-8")
    usual = [x.name for x in vars(metrics).values() if isinstance(x, metrics.Series)]
    assert [name for name in usual if f"`{name}`" not in page] == []


def test_a_forgotten_model_leaves_no_series(repository):
    names = [f"m{number}" for number in range(40)]
    for name in names:
        write_model(repository, name, ECHO)
    app = create_app(repository, model_control_mode="explicit", tfserving_metrics_path="/tf")
    with TestClient(app) as client:
        for name in names:
            client.post(f"/v2/repository/models/{name}/load").raise_for_status()
            client.post(f"/v1/models/{name}:predict", json=ROWS).raise_for_status()
            client.post(f"/v2/repository/models/{name}/unload").raise_for_status()
        text = client.get("/metrics").text
    assert '"m0"' not in text
    assert 'model="m39"' in text
    assert 'model_name="m39"' in text


def test_the_buckets_keep_the_released_bounds():
    released = [0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05]
    released += [0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0]
    assert set(released) <= set(SECONDS)


def test_a_95th_percentile_is_within_a_quarter():
    """At worst, every request is just above a bucket's lower bound, or the last 6% at its upper."""
    for low, high in itertools.pairwise(SECONDS):
        assert 1 < (low + 0.95 * (high - low)) / low < 1.25
        assert low / high > 0.75


def test_only_a_few_retired_versions_keep_their_series():
    counts = ModelMetrics()
    for version in range(10):
        counts.versions[version].requests[200] += 1
    counts.forget_old(serving=[0, 9])
    kept = {labels[1] for series, labels in counts.samples("m") if series == VERSION_REQUESTS}
    assert kept == {"0", "5", "6", "7", "8", "9"}


def test_a_model_with_no_traffic_adds_only_its_state(repository):
    for number in range(40):
        write_model(repository, f"m{number:02}", ECHO)
    with TestClient(create_app(repository, triton_metrics=True)) as client:
        text = client.get("/metrics").text
        assert "_bucket" not in text
        assert len(samples(client, "tensorgate_queue_depth")) == 32
        assert re.findall(r'(\w+){model="m39"', text) == ["tensorgate_version_state"]
        client.post("/v1/models/m39:predict", json=ROWS).raise_for_status()
        for name in ("tensorgate_model_seconds_count", "nv_inference_request_success_total"):
            assert total(client, name, model="m39") == 1
        assert len(samples(client, "tensorgate_queue_depth")) == 33
