import pytest


@pytest.fixture
def server(site):
    """A module's `site` fixture starts one server, and yields it with its gates or repository."""
    return site[0]
