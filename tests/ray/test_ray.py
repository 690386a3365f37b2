"""`tensorgate.ray.build`: its arguments here, and a real cluster in a process apart."""

import os
import re
import subprocess
import sys
import tempfile

import pytest

from tensorgate.ray import build
from tests.support import ROOT

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20"),  # Ray's own models.
]

# Or Ray's workers yield to every other process, and a proxy that is slow to start is replaced.
FOR_A_BUSY_MACHINE = {
    "RAY_worker_niceness": "0",
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "120",
}
# Work that no test looks at, in each of a dozen processes.
LESS_WORK = {
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_task_events_report_interval_ms": "0",
}


@pytest.mark.skipif(sys.platform != "linux", reason="needs a network namespace")
@pytest.mark.timeout(900)
def test_on_a_real_cluster():
    inside = [sys.executable, "-m", "pytest", "tests/ray/on_ray.py", "-p", "no:cacheprovider"]
    inside += ["-p", "pytest_timeout", "--noconftest"]
    # Ray leaves files and processes open in its driver, and warns of its own future.
    inside += ["--timeout=400", "--tb=short", "--exitfirst", "-W", "default", "--disable-warnings"]
    env = {k: v for k, v in os.environ.items() if not k.startswith(("TENSORGATE_", "RAY_"))}
    env |= {"RAY_USAGE_STATS_ENABLED": "0", **FOR_A_BUSY_MACHINE, **LESS_WORK}
    # Not tmp_path, which is too long for the paths of Ray's sockets.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp") as folder:
        done = subprocess.run(
            [sys.executable, "-m", "tests.ray.loopback_only", *inside, f"--basetemp={folder}/t"],
            cwd=ROOT,
            env=env | {"RAY_TMPDIR": folder, "HOME": folder},
            timeout=850,
        )
    assert done.returncode == 0


def deployment(**args):
    return build({"repository": "s3://bucket/models", **args})._bound_deployment


def test_the_repository_reaches_the_replica_as_it_was_written():
    assert deployment().init_args[0]["path"] == "s3://bucket/models"


def test_rays_limits_follow_ours_unless_they_are_given():
    assert deployment().max_ongoing_requests == 1024
    assert deployment(max_queue_size=50).max_ongoing_requests == 50
    assert deployment(max_ongoing_requests=7).max_ongoing_requests == 7


def test_values_may_be_text_as_serve_run_passes_them():
    built = deployment(num_replicas="3", max_queue_size="50", demo="false")
    assert (built.num_replicas, built.max_ongoing_requests) == (3, 50)


def test_variables_meant_for_the_command_are_left_out(monkeypatch):
    monkeypatch.setenv("TENSORGATE_DEMO", "1")
    monkeypatch.setenv("TENSORGATE_WORKERS", "4")
    assert deployment().init_args == ({"demo": False, "path": "s3://bucket/models", "workers": 1},)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"repository": None}, "give either repository"),
        ({"repository": ""}, "give either repository"),
        ({"demo": True}, "give either repository"),
        ({"repository": ["a", "b"]}, "repository: expected a path or a URL, got ['a', 'b']"),
        ({"replicas": 2}, "unknown argument 'replicas' (did you mean 'num_replicas'?)"),
        ({"timeout-s": 2}, "(did you mean 'timeout_s'?)"),
        ({"timeout_s": -1}, "timeout_s: Input should be greater than 0, got -1"),
        ({"workers": 2}, "use num_replicas"),
        ({"http_port": 80}, "see Serve's http_options"),
        ({"route_prefix": "/a"}, "give it to serve.run"),
        ({"num_gpus": 1}, "num_gpus belongs inside ray_actor_options"),
        ({"allow_shared_memory": True}, "does not work under Ray"),
        ({"num_replicas": 0}, "num_replicas"),
        ({"num_replicas": "many"}, "num_replicas"),
        ({"ray_actor_options": {"cpus": 1}}, "cpus"),
        ({"autoscaling_config": {"min_replicas": 3, "max_replicas": 2}}, "max_replicas"),
        ({"autoscaling_config": {"max_replica": 2}}, "(did you mean 'max_replicas'?)"),
    ],
)
def test_a_wrong_argument_is_named(args, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        deployment(**args)


def test_a_bare_path_is_shown_its_place():
    with pytest.raises(ValueError, match="build takes a dict"):
        build("models")
