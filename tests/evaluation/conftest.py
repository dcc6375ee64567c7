import json

import pytest

from jaxserve import evaluate
from jaxserve.protocol.frontend import Frontend
from tests.cli.conftest import jaxserve  # noqa: F401
from tests.scripted import ScriptedBackend


@pytest.fixture
def suite(tmp_path):
    def write(*rows, name="suite.jsonl"):
        lines = [row if isinstance(row, str) else json.dumps(row) for row in rows]
        (tmp_path / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
        return tmp_path / name

    return write


@pytest.fixture
def score(suite):
    """On the scripted back end, unless another is given. There a token is a byte, and costs a third of its value."""

    def run(*rows, backend=None, **options):
        return evaluate(Frontend(backend or ScriptedBackend()), suite(*rows), **options)

    return run
