"""Making a response: what the model is asked, and what comes back."""

import asyncio
import json

import httpx
import openai
import pydantic
import pytest

from jaxserve.api.http.responses.spelling import Spelling
from jaxserve.protocol import GenerationFailed, MessageDelta, ToolCallDelta
from tests.api.responses.wire import BUSY_TURN, WEATHER, created, names, streamed, without_ids
from tests.scripted import INFO, SEED, script

PROMPT = '<user>"Hi"'  # as the scripted backend renders it
CHAT_WEATHER = {"type": "function", "function": {name: WEATHER[name] for name in ("name", "description", "parameters")}}


class Place(pydantic.BaseModel):
    city: str


def test_text_cut_by_the_limit_is_incomplete(responses, backend):
    response = responses.create(model=INFO.model, input="Hi", max_output_tokens=5, metadata={"a": "b"})
    assert (response.output_text, response.status) == (script(len(PROMPT), 5), "incomplete")
    assert (response.incomplete_details.reason, response.output[0].status) == ("max_output_tokens", "incomplete")
    usage = response.usage
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (10, 5, 15)
    assert (usage.input_tokens_details.cached_tokens, response.metadata) == (5, {"a": "b"})
    assert (response.seed, response.system_fingerprint) == (SEED, INFO.fingerprint)
    assert not backend.requests[0].stream


def test_a_turn_becomes_items_and_a_stream_tells_each_step(server, backend):
    backend.turn = BUSY_TURN
    whole, events = created(server, tools=[WEATHER]), streamed(server, tools=[WEATHER])
    assert [item["type"] for item in whole["output"]] == ["reasoning", "message", "function_call", "function_call"]
    reasoning, message, *calls = whole["output"]
    assert (reasoning["content"][0]["text"], message["content"][0]["text"]) == ("Hmm.", "One moment.")
    assert [(c["call_id"], json.loads(c["arguments"])["city"]) for c in calls] == [
        ("call_a", "Oslo"),
        ("call_b", "Rome"),
    ]
    assert (whole["status"], whole["usage"]["output_tokens_details"]) == ("completed", {"reasoning_tokens": 4})

    def item(stream, parts):
        inner = [f"{stream}.delta", f"{stream}.delta", f"{stream}.done"]
        return ["output_item.added", *(["content_part.added", *inner, "content_part.done"] if parts else inner)]

    steps = [("reasoning_text", True), ("output_text", True), *[("function_call_arguments", False)] * 2]
    expected = [name for step in steps for name in (*item(*step), "output_item.done")]
    assert names(events) == ["created", "in_progress", *expected, "completed"]
    final = events[-1]["response"]
    assert without_ids(final) == without_ids(whole)
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == final["output"]
    texts = ["Hmm.", "One moment.", '{"city":"Oslo"}', '{"city":"Rome"}']
    for index, (each, text) in enumerate(zip(final["output"], texts, strict=True)):
        own = [event for event in events if event.get("item_id") == each["id"]]
        assert ({e["output_index"] for e in own}, "".join(e.get("delta", "") for e in own)) == ({index}, text)


def test_an_empty_turn_is_an_empty_message(server, backend):
    backend.turn = [MessageDelta()]
    assert [part["text"] for item in created(server)["output"] for part in item["content"]] == [""]


def test_a_call_that_is_cut_short_is_incomplete_and_stays_out_of_the_next_prompt(server, backend):
    backend.turn = BUSY_TURN
    by_length = created(server, tools=[WEATHER], max_output_tokens=6)
    by_stop = created(server, tools=[WEATHER], stop=script(len(PROMPT), 6)[-1])
    for response, status in ((by_length, "incomplete"), (by_stop, "completed")):
        assert response["status"] == status
        assert [item["status"] for item in response["output"]] == ["completed", "completed", "incomplete"]
        created(server, previous_response_id=response["id"])
        assert backend.chats[-1].messages[1] == {"role": "assistant", "reasoning": "Hmm.", "content": "One moment."}


def test_the_clients_helpers_parse_and_stream_sync_and_async(server, responses, backend):
    call = ToolCallDelta(0, "call_a", "Place", '{"city":"Rome"}')
    backend.turn = [MessageDelta(content='{"city":'), MessageDelta(content='"Oslo"}'), MessageDelta(tool_calls=(call,))]
    ask = {"model": INFO.model, "input": "Hi", "text_format": Place, "tools": [openai.pydantic_function_tool(Place)]}

    async def with_asyncio():
        direct = openai.DefaultAsyncHttpxClient(trust_env=False, verify=False)
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=direct) as client:
            parsed = await client.responses.parse(**ask)
            async with client.responses.stream(**ask) as stream:
                assert [e.snapshot async for e in stream if e.type.endswith("text.delta")] == snapshots
                return [await stream.get_final_response(), parsed]

    with responses.stream(**ask) as stream:
        snapshots = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
        results = [stream.get_final_response(), responses.parse(**ask), *asyncio.run(with_asyncio())]
    assert snapshots == ['{"city":', '{"city":"Oslo"}']
    for result in results:
        assert (result.output_parsed, result.output[1].parsed_arguments) == (Place(city="Oslo"), Place(city="Rome"))
    schema = json.loads(backend.requests[-1].sampling.structured_outputs.json)
    assert schema == Place.model_json_schema() | {"additionalProperties": False}
    answer = {"type": "function_call_output", "call_id": "call_a", "output": "sunny"}
    responses.create(model=INFO.model, input=[*results[1].output, answer])  # the client's own objects go back in
    assert backend.chats[-1].messages[-1] == {"role": "tool", "tool_call_id": "call_a", "content": "sunny"}


def test_items_become_the_messages_of_a_chat(server, backend):
    def call(name):
        return {"type": "function_call", "call_id": name, "name": "weather", "arguments": "{}"}

    given = [
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "content": [{"type": "input_text", "text": "Oslo?"}, {"type": "input_text", "text": "Rome?"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Two cities."}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
        call("a"),
        call("b"),
        {"type": "function_call_output", "call_id": "a", "output": "rain"},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "sun"}]},
        {"role": "assistant", "content": "Go to Rome."},
        {"role": "developer", "content": "Now in French."},
    ]
    created(server, instructions="Be brief.", input=given, tools=[WEATHER])
    calls = [{"id": i, "type": "function", "function": {"name": "weather", "arguments": "{}"}} for i in "ab"]
    assert backend.chats[0].tools == [CHAT_WEATHER]
    assert backend.chats[0].messages == [
        {"role": "system", "content": "Be brief.\n\nBe kind."},
        {"role": "user", "content": "Oslo?\nRome?"},
        {"role": "assistant", "reasoning": "Two cities.", "content": "Wait.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "a", "content": "rain"},
        {"role": "tool", "tool_call_id": "b", "content": "sun"},
        {"role": "assistant", "content": "Go to Rome."},
        {"role": "developer", "content": "Now in French."},
    ]


def test_a_response_asks_the_engine_what_the_same_chat_completion_does(server, backend):
    shared = {"temperature": 0.5, "top_p": 0.9, "top_k": 7, "seed": 3, "priority": 2, "cache_salt": "s", "stop": ["?"]}
    shared |= {"parallel_tool_calls": False, "request_id": "mine", "top_logprobs": 2}
    own = {"tools": [WEATHER], "tool_choice": {"type": "function", "name": "weather"}, "reasoning": {"effort": "none"}}
    created(server, **shared, **own, text={"format": {"type": "json_object"}})
    chat = {
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 20,
        "tools": [CHAT_WEATHER],
        "logprobs": True,
    }
    chat |= {"tool_choice": {"type": "function", "function": {"name": "weather"}}, "reasoning_effort": "none"}
    assert server.post("/v1/chat/completions", shared | chat | {"response_format": {"type": "json_object"}}).is_success
    assert backend.requests[0] == backend.requests[1]
    assert backend.chats[0].chat_template_kwargs == backend.chats[1].chat_template_kwargs != {}


def test_allowed_tools_limit_the_calls_but_not_the_prompt(server, backend):
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "weather"}]}
    tools = [{"type": "function", "name": "other"}, WEATHER]
    assert created(server, tools=tools, tool_choice=choice)["tool_choice"] == choice
    turn = backend.requests[0].turn
    assert (list(turn.tools), turn.tool_choice, len(backend.chats[0].tools)) == ([CHAT_WEATHER], "required", 2)


def test_logprobs_are_the_same_streamed_or_not(server):
    ask = {"include": ["message.output_text.logprobs"], "top_logprobs": 2, "max_output_tokens": 70}
    whole, events = created(server, **ask), streamed(server, **ask)
    entries = whole["output"][0]["content"][0]["logprobs"]
    assert [(e["token"], e["logprob"]) for e in entries] == [(c, -ord(c) / 3) for c in script(len(PROMPT), 70)]
    assert [top["token"] for top in entries[0]["top_logprobs"]] == ["k", "l"]
    assert [entry for event in events if "delta" in event for entry in event["logprobs"]] == entries
    assert without_ids(events[-1]["response"]) == without_ids(whole)


@pytest.mark.parametrize("pieces", [["t", "é", " too"], ["té too"], ["té t", "oo"]])
def test_a_messages_logprobs_leave_out_reasoning_markup_and_calls(pieces):
    tokens = [
        b"<think>",
        b"t",
        b"\xc3\xa9",
        b"</think>",
        b"\n",
        b"t",
        b"\xc3",
        b"\xa9",
        b" too",
        b"<call>",
        b"t",
        b"</s>",
    ]
    spelling = Spelling()
    spelling.add({"bytes": list(token), "place": place} for place, token in enumerate(tokens))
    spelling.take("té", after_markup=True)
    taken = [entry for i, piece in enumerate(pieces) for entry in spelling.take(piece, after_markup=not i)]
    assert [entry["place"] for entry in taken] == [5, 6, 7, 8]


def test_a_failure_is_a_status_before_the_first_event_and_two_events_after_it(server, backend):
    backend.fail_at = (2, GenerationFailed("no finite logit"))
    events = streamed(server)
    assert names(events)[-3:] == ["output_item.done", "error", "failed"]
    failed = events[-1]["response"]
    assert (events[-2]["code"], failed["error"]["message"]) == ("generation_failed", "no finite logit")
    assert (failed["status"], failed["output"][0]["content"][0]["text"]) == ("failed", script(len(PROMPT), 2))
    assert server.get(f"/v1/responses/{failed['id']}").json() == failed
    kept = server.server.responses.store.size
    assert server.post("/v1/responses", {"input": "Hi"}).status_code == 500
    backend.capacity = 0
    for mode in ({}, {"stream": True}, {"background": True}, {"background": True, "stream": True}):
        assert server.post("/v1/responses", {"input": "Hi"} | mode).status_code == 429
    assert server.server.responses.store.size == kept


def user(content):
    return {"input": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"input": []}, "input is empty"),
        ({"input": 5}, "input must be a string or a list"),
        ({"input": [5]}, "input[0] must be an object"),
        ({"input": [{"content": "Hi"}]}, "input[0].role is required"),
        ({"input": [{"role": "robot", "content": "Hi"}]}, "input[0].role must be one of"),
        ({"input": [{"type": ["message"]}]}, "input[0].type must be a string"),
        ({"input": [{"type": "web_search_call"}]}, "'web_search_call', which is not supported"),
        ({"input": [{"type": "reasoning", "encrypted_content": "x"}]}, "encrypted_content can be read only"),
        ({"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]}, "no finished function_call"),
        ({"input": [{"role": "user", "content": ""}] * 10_001}, "the limit is 10000"),
        (user([{"type": "input_file", "file_id": "x"}]), "input[0].content[0] has the type 'input_file'"),
        (user("x" * 5000), "maximum context length"),
        ({"tools": [{"type": "web_search"}]}, "tools[0] has the type 'web_search'"),
        ({"tools": [CHAT_WEATHER]}, "name and parameters stand beside type"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function", "name": "x"}}, "'x', which is not among tools"),
        ({"tools": [WEATHER], "tool_choice": {"type": "mcp"}}, "tool_choice has the type 'mcp'"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"text": {"format": {"type": "json_schema", "name": "x"}}}, "text.format.schema is required"),
        ({"text": {"verbosity": "low"}}, "text.verbosity='low' is not supported"),
        ({"reasoning": {"effort": "vast"}}, "reasoning.effort must be one of"),
        ({"reasoning": {"summary": "detailed"}}, "reasoning.summary='detailed' is not supported"),
        ({"include": ["file_search_call.results"]}, "include has 'file_search"),
        ({"conversation": "conv_1"}, "use previous_response_id"),
        ({"truncation": "auto"}, "truncation='auto' is not supported"),
        ({"n": 2}, "a response has one sample"),
        ({"max_tokens": 5}, "no field 'max_tokens'"),
        ({"metadata": {"a": 1}}, "a value of metadata must be a string"),
        ({"background": True, "store": False}, "needs store"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused_by_name(server, backend, body, cause):
    reply = server.post("/v1/responses", {"input": "Hi", "stream": True} | body)
    assert (reply.status_code, backend.requests) == (400, [])
    assert cause in reply.json()["error"]["message"]


def test_no_value_of_a_wrong_type_is_the_servers_fault(server):
    items = [
        {"type": "message", "id": "m", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
        {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}", "status": "completed"},
        {"type": "function_call_output", "call_id": "a", "output": "rain"},
    ]
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]}
    body = {"input": items, "tools": [{"type": "function", "name": "f", "strict": True}], "tool_choice": choice}
    body |= {"text": {"format": {"type": "json_schema", "name": "n", "schema": {}}}, "reasoning": {"effort": "low"}}
    body |= {"include": ["reasoning.encrypted_content"], "metadata": {"a": "b"}, "instructions": "x", "user": "u"}

    def variants(value):
        yield from (1.5, [[]], {"a": {}})
        if isinstance(value, dict):
            yield from (value | {key: other} for key, item in value.items() for other in variants(item))
        elif isinstance(value, list):
            yield from (
                [*value[:i], other, *value[i + 1 :]] for i, item in enumerate(value) for other in variants(item)
            )

    created(server, **body)
    with httpx.Client(trust_env=False, verify=False) as client:
        post = client.post
        statuses = [
            post(f"{server.url}/v1/responses", json=each).status_code for each in variants(body | {"stop": "a"})
        ]
    assert set(statuses) == {200, 400}
    assert statuses.count(200) <= 3  # any object is a schema, and so on
