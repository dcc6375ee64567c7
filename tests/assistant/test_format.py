"""`version-1` is what a server with `OWN` left: its SQLite file, the same in Redis, and the files. Never rewrite it."""

import json
import shutil
from pathlib import Path

import redis

from tests.assistant.conftest import RETRIEVAL, texts
from tests.scripted import wait_until

SAMPLE = Path(__file__).with_name("version-1")
OWN = RETRIEVAL | {"conversations": {"ttl_days": 10**6, "response_ttl_days": 10**6}}


def test_what_version_1_stored_opens_whole(serve, shared, tmp_path):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    sample = json.loads((SAMPLE / "sample.json").read_text())
    if shared:
        with redis.Redis.from_url(shared["redis"]) as store:
            for key, values in sample["hashes"].items():
                store.hset(key, mapping=values)
            for key, values in sample["sorted sets"].items():
                store.zadd(key, values)
    name, response, store = sample["ids in Redis" if shared else "ids in SQLite"]
    client = (node := serve(OWN, **shared)).client()
    assert client.conversations.retrieve(name).metadata == {"topic": "bees"}
    assert texts(client, name) == ["What do bees make?", "Honey [1]."]
    assert client.responses.retrieve(response).output[1].content[0].annotations[0].filename == "bees.txt"
    wait_until(lambda: client.vector_stores.search(store, query="honey").data)
    client.responses.create(previous_response_id=response, input="More")
    assert node.backend.prompts[0].endswith("What do bees make?<assistant>Honey [1].<user>More")
