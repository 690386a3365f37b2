"""Requests made up from our OpenAPI document get no 5xx, and replies that match the document."""

import subprocess
import sys

import pytest

CHECKS = "not_a_server_error,content_type_conformance,response_schema_conformance"


@pytest.mark.heavy
@pytest.mark.timeout(300)
def test_generated_requests(serve, tmp_path):
    # Outside explicit mode, load and unload answer 503 as Triton's do.
    server = serve("--demo", "--model-control-mode=explicit", "--load-model=*")
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
    command += [f"--checks={CHECKS}", "--phases=examples,fuzzing", "--max-examples=15", "--seed=1"]
    command += ["--suppress-health-check=all"]
    # Unloading comes last, so that the other routes meet a model that serves.
    for selection in ("--exclude-path-regex=unload", "--include-path-regex=unload"):
        run = subprocess.run([*command, selection], cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout + run.stderr
    assert "Traceback" not in server.log
