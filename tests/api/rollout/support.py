"""What the tests of splits and shadows share."""

import httpx

from tests.gates import metric, outputs
from tests.support import PATIENCE_S, eventually

POLL = "--poll-interval-s=0.05"
LABELS = "labels = { stable = 1, canary = 2 }\n"
KEYS = [f"user-{number}" for number in range(60)]


def configure(gate, text):
    """As editors and Kubernetes do it, so that no scan sees half a file."""
    (draft := gate.folder / "model.toml").write_text(text)
    draft.replace(gate.repository / gate.name / "model.toml")


def version_for(client, model, key=None):
    """The version that answers, by its header. A gated model's answer must agree."""
    headers = {"X-Routing-Key": key} if key else {}
    reply = client.post(f"/v1/models/{model}:predict", json={"inputs": {"x": [1]}}, headers=headers)
    (version,) = outputs(reply)["y"]
    assert reply.headers["X-Model-Version"] == str(version)
    return version


def canary_users(server, model):
    """Over a new connection, which another worker may take."""
    with httpx.Client(base_url=server.url, timeout=PATIENCE_S, trust_env=False) as client:
        return {key for key in KEYS if version_for(client, model, key) == 2}


def wait_for_copies(server, model, **expected):
    def counts():
        results = "same", "different", "failed", "dropped"
        found = {x: metric(server, "shadow_requests_total", model=model, result=x) for x in results}
        return {result: count for result, count in found.items() if count}

    eventually(lambda: sum(counts().values()) >= sum(expected.values()), "the copies")
    assert counts() == expected
