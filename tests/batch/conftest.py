import pytest

from tests.cli.conftest import jaxserve, spawn  # noqa: F401


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("jaxserve.batch.reading.source.BLOCK_ROWS", 8)
