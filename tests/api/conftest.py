import pytest

from tests.api.serving import serving
from tests.scripted import ScriptedBackend


@pytest.fixture
def backend():
    return ScriptedBackend()


@pytest.fixture
def server(backend):
    with serving(backend) as running:
        yield running
