import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support import Server

# Tests share few cores, where OpenMP's threads would spin while they wait for each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def repository(tmp_path):
    folder = tmp_path / "models"
    folder.mkdir()
    return folder


@pytest.fixture
def serve(tmp_path):
    """Start a server with these arguments; it is stopped after the test."""
    servers = []

    def start(*arguments, ready=True, **options):
        servers.append(server := Server(tmp_path, *arguments, **options))
        return server.wait_until_ready() if ready else server

    yield start
    for server in servers:
        server.stop()


@pytest.fixture
def server(site):
    """A module's `site` fixture starts one server, and yields it with its gates or repository."""
    return site[0]


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("demo"), "--demo", "--grpc-port=0") as server:
        yield server


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="count a skipped test as a failure")


def fail_if_skipped(report, config):
    if report.skipped and not hasattr(report, "wasxfail") and config.getoption("--no-skips"):
        report.outcome, report.longrepr = "failed", f"{report.longrepr[2]} (--no-skips)"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return fail_if_skipped((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = fail_if_skipped((yield), item.config)
    # Some tests log file names that are not UTF-8, which pytest-xdist cannot send.
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report
