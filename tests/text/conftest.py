import json

import pytest

from jaxserve.text import load_tokenizer
from tests.text import cases


@pytest.fixture(scope="session")
def expected():
    return json.loads(cases.EXPECTED.read_text())


@pytest.fixture(scope="session", params=["byte_level", "metaspace", "sentencepiece"])
def tokenizer(request):
    """Each kind in turn."""
    return load_tokenizer(cases.FIXTURES / request.param)


@pytest.fixture(scope="session")
def byte_level():
    return load_tokenizer(cases.FIXTURES / "byte_level")
