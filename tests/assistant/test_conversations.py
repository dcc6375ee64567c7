import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve.assistant.turns.prompt import cuts
from jaxserve.protocol import Unavailable
from tests.assistant.conftest import RETRIEVAL, refused, texts
from tests.assistant.models import Reader, Talker
from tests.fleet.cluster import tenants
from tests.scripted import wait_until


def echo(prompt):
    return f"Re: {prompt.rpartition('<user>')[2]}"


def test_openais_client_drives_a_conversation(serve):
    node = serve({"defaults": {"system_prompt": "Be kind."}}, Talker(echo))
    client = node.client()
    made = client.conversations.create(items=[{"role": "user", "content": "One"}], metadata={"a": "b"})
    assert client.conversations.retrieve(made.id).metadata == {"a": "b"}
    assert client.conversations.update(made.id, metadata={"c": "d"}).metadata == {"c": "d"}
    (added,) = client.conversations.items.create(made.id, items=[{"role": "assistant", "content": "Two"}]).data
    response = client.responses.create(model="talker", conversation=made.id, input="Three", instructions="Be short.")
    assert (response.output_text, response.conversation.id) == ("Re: Three", made.id)
    assert node.backend.prompts == ["<system>Be kind.\n\nBe short.<user>One<assistant>Two<user>Three"]
    with client.responses.stream(model="talker", conversation={"id": made.id}, input="Four") as stream:
        assert stream.get_final_response().output_text == "Re: Four"
    assert client.conversations.items.retrieve(added.id, conversation_id=made.id).content[0].text == "Two"
    client.conversations.items.delete(added.id, conversation_id=made.id)
    assert texts(client, made.id) == ["One", "Three", "Re: Three", "Four", "Re: Four"]
    assert client.conversations.delete(made.id).deleted
    for gone in (lambda: client.conversations.retrieve(made.id), lambda: client.responses.retrieve(response.id)):
        with refused(404):
            gone()


def test_turns_at_once_on_two_servers_are_all_kept_whole(serve, shared):
    clients = [serve({}, Talker(echo), **shared).client() for _ in range(2)]
    name = clients[0].conversations.create().id
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: clients[n % 2].responses.create(conversation=name, input=f"q{n}"), range(16)))
    kept = texts(clients[1], name)
    assert sorted(zip(kept[::2], kept[1::2], strict=True)) == sorted((f"q{n}", f"Re: q{n}") for n in range(16))


def test_history_outlasts_the_server_and_is_its_tenants_alone(serve, shared):
    options = {"policy": tenants(acme={}, other={}), **shared}
    client = (node := serve({}, Talker(echo), **options)).client("acme")
    name, first = client.conversations.create().id, client.responses.create(input="Chained")
    client.responses.create(conversation=name, input="Kept")
    node.stop()
    client, other = (node := serve({}, Talker(echo), **options)).client("acme"), node.client("other")
    client.responses.create(previous_response_id=first.id, input="On")
    assert node.backend.prompts == ["<user>Chained<assistant>Re: Chained<user>On"]
    for call in (
        lambda: other.conversations.items.list(name),
        lambda: other.conversations.delete(name),
        lambda: other.responses.create(conversation=name, input="Mine"),
        lambda: other.responses.create(previous_response_id=first.id, input="Mine"),
        lambda: other.responses.delete(first.id),
    ):
        with refused(404):
            call()
    assert texts(client, name) == ["Kept", "Re: Kept"]


def test_a_conversation_expires(serve):
    client = serve({"conversations": {"ttl_days": 0.2 / 86_400}}).client()
    name = client.conversations.create().id
    time.sleep(0.25)
    with refused(404, "no conversation"):
        client.responses.create(conversation=name, input="Hi")


def test_a_stopped_turn_is_kept_as_far_as_it_came_and_a_failed_one_is_not(serve):
    client = (node := serve({}, Talker("abcdefghi"))).client()
    name, node.backend.hold_at = client.conversations.create().id, 2
    running = client.responses.create(conversation=name, input="Stopped", background=True)
    wait_until(lambda: node.backend.tokens == 2)
    assert client.responses.cancel(running.id).status == "cancelled"
    node.backend.hold_at, node.backend.fail_at = None, (1, Unavailable("it died"))
    *_, last = client.responses.create(conversation=name, input="Failed", stream=True)
    assert last.response.status == "failed"
    assert texts(client, name) == ["Stopped", "abcdef"]


def test_a_retry_with_its_idempotency_key_is_one_whole_turn(serve):
    client = (node := serve({}, Talker("abcdefghi"))).client()
    name, node.backend.hold_at = client.conversations.create(items=[{"role": "user", "content": "Hi"}]).id, 1
    asked = {"conversation": name, "input": "Go", "extra_headers": {"idempotency-key": "k"}}
    with client.responses.create(**asked, stream=True) as stream:
        next(event for event in stream if event.type == "response.output_text.delta")
    wait_until(lambda: texts(client, name) == ["Hi", "Go", "abc"])
    node.backend.release.set()
    assert [client.responses.create(**asked).output_text for _ in range(2)] == ["abcdefghi"] * 2
    assert (texts(client, name), len(node.backend.requests)) == (["Hi", "Go", "abcdefghi"], 1)


def test_a_full_tenant_is_refused_until_it_deletes(serve):
    client = serve({"conversations": {"tenant_storage_mb": 0.001}}).client()
    name = client.conversations.create(items=[{"role": "user", "content": "x" * 2000}]).id
    with refused(413, "delete some"):
        client.responses.create(input="Hi")
    client.conversations.delete(name)
    assert client.responses.create(input="Hi").output_text == "Fine."


@pytest.mark.parametrize(
    ("body", "told"),
    [
        ({"items": "text"}, "items"),
        ({"items": [{"role": "king", "content": "x"}]}, "role"),
        ({"items": [{"role": "user", "content": "x"}] * 101}, "100"),
        ({"items": [{"id": "a", "type": "message", "role": "user", "content": "x"}] * 2}, "twice"),
        ({"metadata": {"a": 1}}, "metadata"),
    ],
)
def test_a_bad_conversation_is_refused_with_its_cause(serve, body, told):
    reply = serve().post("/v1/conversations", body)
    assert (reply.status_code, told in reply.text) == (400, True), reply.text


@settings(max_examples=200, derandomize=True)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=40), st.integers(60, 300))
def test_a_later_turn_never_moves_an_earlier_cut(sizes, budget):
    found = cuts(sizes, budget)
    assert sum(sizes[found[-1] :]) <= budget
    assert (before := cuts(sizes[:-1], budget)) == found[: len(before)]


def talk(client, count, **options):
    name = client.conversations.create().id
    lines = ["My parrot is called Pixel.", *(f"Tell me fact number {n} about rivers." for n in range(count - 1))]
    return name, [client.responses.create(conversation=name, input=line, **options) for line in lines]


def test_history_is_trimmed_to_the_tiers_budget_and_most_prompts_extend_the_last(serve):
    node = serve({"defaults": {"system_prompt": "Rules."}}, policy=tenants(acme={"max_context": 600}))
    name, responses = talk(node.client("acme"), 24, max_output_tokens=100)
    prompts = node.backend.prompts
    assert max(map(len, prompts)) in range(420, 501)
    assert all(each.startswith("<system>Rules.<user>") for each in prompts)
    assert sum(not later.startswith(earlier) for earlier, later in itertools.pairwise(prompts)) <= 24 // 5
    assert responses[-1].turns_left_out > 10
    assert len(texts(node.client("acme"), name)) == 48
    with refused(400):
        node.client("acme").responses.create(conversation=name, input="All", truncation="disabled")


def test_a_relevant_turn_is_recalled_into_the_newest_message(serve):
    node = serve(RETRIEVAL | {"defaults": {"history": "relevant", "max_prompt_tokens": 700}})
    name, _ = talk(node.client(), 20)
    node.client().responses.create(conversation=name, input="What is my parrot called?")
    before, last = node.backend.prompts[-2:]
    assert "Pixel" not in before
    assert "My parrot is called Pixel." in last.rpartition("<user>")[2]
    assert len(last) <= 700


def test_a_summary_is_written_once_for_a_cut_and_goes_with_what_it_summarized(serve):
    def reply(prompt):
        return "Fine." if "Summarize" not in prompt else "Has Pixel." if "Pixel" in prompt else "Rivers."

    node = serve({"defaults": {"history": "summarize", "max_prompt_tokens": 700}}, Talker(reply), Reader())
    name, _ = talk(client := node.client(), 14)
    assert sum("Summarize" in each for each in node.backend.prompts) == 1
    assert "Has Pixel." in node.backend.prompts[-1]
    client.conversations.items.delete(
        client.conversations.items.list(name, order="asc").data[0].id, conversation_id=name
    )
    client.responses.create(conversation=name, input="And now?")
    assert "Pixel" not in node.backend.prompts[-1]


def test_a_chain_of_responses_keeps_its_summary_too(serve):
    node, last = serve({"defaults": {"history": "summarize", "max_prompt_tokens": 700}}), None
    for n in range(14):
        last = (
            node.client().responses.create(previous_response_id=last, input=f"Tell me fact number {n} about rivers.").id
        )
    assert sum("Summarize" in each for each in node.backend.prompts) == 1


def test_a_gateway_has_it_over_plain_replicas(assistants):
    replica = assistants.replica(Talker(echo), Reader())
    client = assistants.serve(RETRIEVAL | {"defaults": {"system_prompt": "Rules."}}, replicas=[replica]).client()
    name, _ = talk(client, 2, model="talker")
    assert texts(client, name)[-1] == "Re: Tell me fact number 0 about rivers."
    assert replica.backend.prompts[-1].startswith("<system>Rules.<user>My parrot")
    assert all(chat.literal for chat in replica.backend.chats)
