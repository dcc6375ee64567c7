from tests.cli.conftest import jaxserve, spawn  # noqa: F401
