import contextlib
import functools
import time

import openai
import pytest

from jaxserve.assistant import config, service
from jaxserve.batch.service.routes import Batches
from jaxserve.batch.storage import Place
from jaxserve.fleet.gateway import Gateway
from jaxserve.fleet.parts import ReplicaParts
from jaxserve.fleet.settings import FleetConfig, GatewayConfig
from tests.assistant.models import Reader, Talker
from tests.fleet.cluster import Cluster
from tests.fleet.conftest import redis_server, shared  # noqa: F401
from tests.scripted import wait_until

RETRIEVAL = {"retrieval": {"embedder": "reader", "reranker": "reader", "chunk_tokens": 30, "overlap_tokens": 5}}


class Assistants(Cluster):
    """All of a test's servers keep their data in one folder, so a later one finds what an earlier one left."""

    def serve(self, own=None, *backends, replicas=(), **settings):
        backends = backends or (() if replicas else (Talker(), Reader()))

        async def start():
            fleet, redis = self._take(FleetConfig, dict(settings)), settings.get("redis")
            parts = (
                Gateway(fleet, GatewayConfig(replica=[r.address for r in replicas]))
                if replicas
                else ReplicaParts(fleet)
            )
            files = functools.partial(Batches, Place.at(self.folder / "data"), 10**9)
            ports = {"host": "127.0.0.1", "port": settings.get("port", 0), "grpc_port": 0}
            server, self.made = service.server(
                config.read(own or {}), parts, files, self.folder / "own", redis, **ports
            )
            await server.start()
            if replicas:
                parts.start(lambda: parts.join(server))
            else:
                await server.open(*backends)
                self.made.check_models()
            return server, parts

        node = self._add(start(), backends)
        wait_until(lambda: node.server.gate.serving)
        node.assistant, node.backends = self.made, backends
        node.client = functools.cache(lambda key="none": self.clients.enter_context(node.openai(key)))
        return node


@pytest.fixture
def assistants(tmp_path):
    with contextlib.closing(Assistants(tmp_path)) as made, contextlib.ExitStack() as made.clients:
        yield made


@pytest.fixture
def serve(assistants):
    return assistants.serve


def store_of(client, files, **options):
    """A vector store that has finished with these files, which are given by name."""
    contents = {name: data.encode() if isinstance(data, str) else data for name, data in files.items()}
    ids = [client.files.create(file=each, purpose="assistants").id for each in contents.items()]
    store = client.vector_stores.create(file_ids=ids, **options)
    while store.status == "in_progress":
        time.sleep(0.01)
        store = client.vector_stores.retrieve(store.id)
    return store.id, ids


def searching(store):
    return [{"type": "file_search", "vector_store_ids": [store]}]


def texts(client, conversation):
    listed = client.conversations.items.list(conversation, order="asc")
    return [item.content[0].text for item in listed if item.type == "message"]


@contextlib.contextmanager
def refused(status, told=""):
    with pytest.raises(openai.APIStatusError) as caught:
        yield caught
    assert (caught.value.status_code, told in caught.value.response.text) == (status, True), caught.value
