import asyncio
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve.assistant.retrieval.chunks import chunks
from jaxserve.assistant.turns.citations import cite
from jaxserve.protocol import Unavailable
from tests.assistant.conftest import RETRIEVAL, refused, searching, store_of
from tests.assistant.models import Reader, Talker
from tests.fleet.cluster import tenants
from tests.media.pdfs import pdf
from tests.scripted import wait_until

FILES = {
    "bees.md": "# Bees\n\nBees make honey from nectar.",
    "rivers.html": "<html><script>honey()</script><p>The Nile flows north.</p></html>",
    "manual.pdf": pdf("Unpack the kettle.", "The warranty lasts seven years."),
}
CACHED = RETRIEVAL | {"semantic_cache": {"threshold": 0.85}}


def found(client, store, query, **options):
    return [(each.filename, each.page) for each in client.vector_stores.search(store, query=query, **options)]


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([" ", ". ", "\n\n", "、", "-" * 90 + " "]), min_size=1, max_size=200), st.integers(0, 8)
)
def test_chunks_fit_overlap_within_bounds_and_lose_no_word(gaps, overlap):
    async def count(text):
        return -(-len(text.encode()) // 4)

    async def cut():
        return [each async for each in chunks(text, count, 16, overlap)]

    text = "".join(f"{chr(0x4E00 + place)}{gap}" for place, gap in enumerate(gaps))
    pieces = asyncio.run(cut())
    assert all(each in text and len(each.encode()) <= 64 for each in pieces)
    assert set("".join(pieces)) >= set("".join(text.split()))
    marks = [{char for char in each if char >= "\u4e00"} for each in pieces]
    assert all(len(first & second) <= overlap for first, second in zip(marks, marks[1:], strict=False))  # noqa: RUF007


def test_a_paragraph_ends_its_chunk_and_a_heading_joins_it():
    async def count(text):
        return len(text.split())

    async def cut():
        return [each async for each in chunks("\n\n".join(["# Bees", bees, nile]), count, 20, 4)]

    bees, nile = "Bees make honey from nectar.", " ".join(f"w{n:03}" for n in range(30))
    first, second, third = asyncio.run(cut())
    assert first == f"# Bees\n\n{bees}"
    assert 1 <= len(second.split()) + len(third.split()) - 30 <= 4


def test_openais_client_drives_a_vector_store(serve):
    stores = (client := serve(RETRIEVAL).client()).vector_stores
    store = stores.create(name="Docs", expires_after={"anchor": "last_active_at", "days": 2})
    assert store.expires_at == store.last_active_at + 2 * 86_400
    bees = stores.files.upload_and_poll(
        vector_store_id=store.id, file=("bees.md", FILES["bees.md"].encode()), poll_interval_ms=5
    )
    others = [("rivers.html", FILES["rivers.html"].encode()), ("manual.pdf", FILES["manual.pdf"])]
    batch = stores.file_batches.upload_and_poll(store.id, files=others, poll_interval_ms=5)
    assert (bees.status, batch.status, batch.file_counts.completed) == ("completed", "completed", 2)
    assert len(stores.file_batches.list_files(batch.id, vector_store_id=store.id).data) == 2
    assert stores.file_batches.cancel(batch.id, vector_store_id=store.id).file_counts.cancelled == 0
    assert found(client, store.id, "How long does the warranty last?")[0] == ("manual.pdf", 2)
    assert found(client, store.id, "honey nectar", ranking_options={"score_threshold": 0.5}) == [("bees.md", None)]
    stores.files.update(bees.id, vector_store_id=store.id, attributes={"year": 2020, "open": True})
    recent = {"type": "and", "filters": [{"type": "gte", "key": "year", "value": 2020.0}]}
    assert found(client, store.id, "Nile", filters=recent) == [("bees.md", None)]
    assert found(client, store.id, "Nile", filters={"type": "eq", "key": "open", "value": 1}) == []
    assert [each.text for each in stores.files.content(bees.id, vector_store_id=store.id)] == [FILES["bees.md"]]
    assert stores.files.delete(bees.id, vector_store_id=store.id).deleted
    assert stores.update(store.id, name="Papers").file_counts.total == len(stores.files.list(store.id).data) == 2
    assert [each.name for each in stores.list()] == ["Papers"]
    assert stores.delete(store.id).deleted
    with refused(404):
        stores.retrieve(store.id)


def test_an_answer_cites_its_file_and_page_and_a_deleted_file_leaves_the_history(serve):
    client = (node := serve(RETRIEVAL, Talker("Seven years [1]."), Reader())).client()
    (store, ids), name = store_of(client, FILES), client.conversations.create().id
    asked = {"model": "talker", "conversation": name, "tools": searching(store)}
    with client.responses.stream(
        input="How long is the warranty?", include=["file_search_call.results"], **asked
    ) as stream:
        kinds, (search, message) = [event.type for event in stream], stream.get_final_response().output
    (citation,) = message.content[0].annotations
    assert (citation.file_id, citation.filename, citation.page, citation.index) == (ids[2], "manual.pdf", 2, 15)
    assert search.results[0].text == "The warranty lasts seven years."
    assert {"response.file_search_call.completed", "response.output_text.annotation.added"} <= set(kinds)
    client.responses.create(input="Thanks", **asked)
    assert node.backend.prompts[1].startswith(node.backend.prompts[0])
    client.files.delete(ids[2])
    client.responses.create(input="And the warranty?", **asked)
    assert "lasts seven" not in node.backend.prompts[2] + client.conversations.items.list(name).to_json()


def test_the_events_that_quote_a_file_go_with_it(serve):
    client = (node := serve(RETRIEVAL)).client()
    store, (file,) = store_of(client, {"bees.md": FILES["bees.md"]})
    options = {"tools": searching(store), "include": ["file_search_call.results"], "background": True, "stream": True}
    *_, last = client.responses.create(input="Honey?", **options)
    assert "nectar" in node.get(path := f"/v1/responses/{last.response.id}?stream=true").text
    client.files.delete(file)
    assert "nectar" not in node.get(path).text + client.responses.retrieve(last.response.id).to_json()


def test_an_answer_without_marks_cites_the_source_that_it_repeats():
    sources = [
        {"file_id": n, "filename": n, "page": 1, "text": t}
        for n, t in (("a", "Bees make honey."), ("b", "The Nile flows north."))
    ]
    assert [each["file_id"] for each in cite("It flows north. Anything else today? See [7].", sources)] == ["b"]


def test_stores_outlast_the_server_and_its_index_and_are_their_tenants_alone(serve, shared, tmp_path):
    options = {"policy": tenants(acme={}, other={}), **shared}
    store, ids = store_of((node := serve(RETRIEVAL, **options)).client("acme"), {"bees.md": FILES["bees.md"]})
    node.stop()
    client, other = (node := serve(RETRIEVAL, **options)).client("acme"), node.client("other")
    assert found(client, store, "honey") == [("bees.md", None)]
    assert all(each.priority == 0 for each in node.backends[1].encodings)  # nothing was indexed again
    assert other.vector_stores.list().data == []
    for call in (
        lambda: found(other, store, "honey"),
        lambda: other.responses.create(input="honey", tools=searching(store)),
        lambda: other.vector_stores.create(file_ids=ids),
        lambda: other.vector_stores.files.delete(ids[0], vector_store_id=store),
    ):
        with refused(404):
            call()
    node.stop()
    shutil.rmtree(tmp_path / "own" / "qdrant")
    client = serve(RETRIEVAL, **options).client("acme")
    wait_until(lambda: found(client, store, "honey"))


def test_a_file_that_a_stopped_server_left_is_finished_by_the_next(serve):
    client = (node := serve(RETRIEVAL)).client()
    node.backends[1].fail_at = 0, Unavailable("it died")
    store = client.vector_stores.create(
        file_ids=[client.files.create(file=("a.txt", b"honey"), purpose="assistants").id]
    )
    assert store.status == "in_progress"
    node.stop()
    client = serve(RETRIEVAL).client()
    wait_until(lambda: found(client, store.id, "honey"))


@pytest.mark.parametrize(("name", "data"), [("a.pdf", FILES["manual.pdf"][:90]), ("a.docx", b"PK\3\4" + bytes(99))])
def test_a_corrupt_file_is_refused_at_once_and_makes_no_store(serve, name, data):
    client = serve(RETRIEVAL).client()
    with refused(400, "invalid_file"):
        store_of(client, {name: data})
    assert client.vector_stores.list().data == []


def test_a_document_in_a_message_is_read_whole(serve):
    client = (node := serve()).client()
    file = client.files.create(file=("manual.pdf", FILES["manual.pdf"]), purpose="user_data")
    inline = {"type": "input_file", "filename": "a.txt", "file_data": "data:text/plain;base64,SGVsbG8="}
    client.responses.create(input=[{"role": "user", "content": [{"type": "input_file", "file_id": file.id}, inline]}])
    assert "[page 2]\nThe warranty lasts seven years." in node.backend.prompts[0]
    assert "a.txt:\n\nHello" in node.backend.prompts[0]


def test_the_semantic_cache_answers_only_the_same_user_in_the_same_setting(serve):
    node = serve(CACHED, policy=tenants(acme={}, other={}))

    def hit(text, key="acme", user="ann", cache=True, **options):
        count, extra = len(node.backend.requests), {"semantic_cache": cache}
        response = node.client(key).responses.create(input=text, safety_identifier=user, extra_body=extra, **options)
        assert response.output_text == "Fine."
        assert hasattr(response, "semantic_cache") == (len(node.backend.requests) == count)
        return hasattr(response, "semantic_cache")

    question = "what is the best way to keep 2 hives of bees warm in winter"
    assert [hit(question), hit(f"Please, {question}?")] == [False, True]
    assert not any([hit(question, "other"), hit(question, user="bo"), hit(question, cache=False)])
    assert not any([hit(question, instructions="In French."), hit(question.replace("2", "3")), hit(f"{question} not")])
    assert not hit(question.replace("warm", "unwarm"))
    assert not any([hit("where does the Nile flow"), hit(question.replace("hives of bees", "bees of hives"))])
    with refused(400, "safety_identifier"):
        hit(question, user=None)


def test_a_cached_answer_goes_with_its_file_or_conversation(serve):
    client = serve(CACHED, Talker("Honey [1]."), Reader()).client()
    store, (file,) = store_of(client, {"bees.md": FILES["bees.md"]})

    def ask(**options):
        own = {"input": "What do bees make?", "user": "ann", "extra_body": {"semantic_cache": True}}
        return client.responses.create(**own, **options)

    first, again = ask(tools=searching(store)), ask(tools=searching(store))
    assert again.semantic_cache == {"similarity": 1.0}
    assert again.output[1].content[0].annotations == first.output[1].content[0].annotations != []
    client.files.delete(file)
    assert not hasattr(ask(tools=searching(store)), "semantic_cache")
    ask(conversation=(name := client.conversations.create().id))
    assert hasattr(ask(), "semantic_cache")
    client.conversations.delete(name)
    assert not hasattr(ask(), "semantic_cache")
