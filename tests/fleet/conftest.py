import contextlib

import pytest

from tests.cli.conftest import jaxserve, spawn  # noqa: F401
from tests.engine.tiers.engines import RedisServer
from tests.fleet.cluster import Cluster


@pytest.fixture
def redis_server(tmp_path):
    server = RedisServer(tmp_path)
    yield server
    server.stop()


@pytest.fixture(params=["in the process", "in Redis"])
def shared(request):
    """The setting for a server's state."""
    return {"redis": request.getfixturevalue("redis_server").url} if request.param == "in Redis" else {}


@pytest.fixture
def cluster(tmp_path):
    with contextlib.closing(Cluster(tmp_path)) as cluster:
        yield cluster
