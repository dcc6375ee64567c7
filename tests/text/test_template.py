import copy
import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxserve.protocol import Chat, InvalidRequest, limits
from jaxserve.text import load_tokenizer
from tests.text import cases
from tests.text.cases import FIXTURES, USER


def with_template(template):
    return load_tokenizer(FIXTURES / "metaspace", chat_template=template)


def calling(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


@pytest.mark.parametrize("name", cases.CHATS)
def test_ids_equal_transformers(name, tmp_path, expected):
    tokenizer = load_tokenizer(cases.write_chat_folder(tmp_path, name))
    assert tokenizer.encode_chat(Chat(**cases.CHATS[name][2])) == expected["chats"][name]


@pytest.mark.parametrize("name", ["metaspace", "sentencepiece"])
def test_a_template_that_writes_bos_gets_one(name):
    tokenizer = load_tokenizer(FIXTURES / name)
    assert tokenizer.encode("hi")[0] == 1
    assert tokenizer.encode_chat(Chat([USER])).count(1) == 1


def test_openai_forms_render_as_transformers_renders_the_plain_ones(expected):
    function = cases.CALL["function"] | {"arguments": json.dumps(cases.CALL["function"]["arguments"])}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": line} for line in USER["content"].split("\n")]},
        {"role": "assistant", "content": None, "tool_calls": [cases.CALL | {"function": function}]},
        {"role": "tool", "content": [{"type": "text", "text": "snow"}], "name": None},
        {"role": "assistant", "content": "Snow.", "tool_calls": None},
    ]
    before = copy.deepcopy(messages)
    assert with_template(cases.TEMPLATE).encode_chat(Chat(messages, cases.TOOLS)) == expected["chats"]["tools"]
    assert messages == before


@pytest.mark.parametrize("arguments", ["", None, "{}", {}])
def test_a_call_without_arguments_has_an_empty_object(arguments):
    tokenizer = with_template("{{ messages[0].tool_calls[0].function.arguments | tojson }}")
    assert tokenizer.decode(tokenizer.encode_chat(Chat([calling(arguments)]))) == "{}"


def test_a_message_is_never_run_as_a_template(byte_level):
    ids = byte_level.encode_chat(Chat([{"role": "user", "content": "{{ 6 * 7 }}"}]))
    assert "{{ 6 * 7 }}" in byte_level.decode(ids)


@pytest.mark.parametrize(
    ("chat", "message"),
    [
        (Chat([]), "messages is empty"),
        (Chat("hi"), "messages must be a list"),
        (Chat(USER), "messages must be a list"),
        (Chat([USER, "hi"]), r"messages\[1\] must be an object"),
        (Chat([{"content": "hi"}]), r"messages\[0\]\.role"),
        (Chat([{"role": "user"}]), "has no content"),
        (Chat([USER | {"content": 3}]), "a string or a list of text parts, got 3"),
        (Chat([USER | {"content": "\udfff"}]), "lone surrogate"),
        (Chat([USER | {"content": [{"type": "image_url", "image_url": {}}]}]), "'image_url'.* only text"),
        (Chat([USER | {"content": [{"type": "text"}]}]), r"content\[0\] must be like"),
        (Chat([USER | {"extra": object()}]), "must be a string, number"),
        (Chat([USER | {3: 4}]), "each key"),
        (Chat([USER | {"tool_calls": "f"}]), "tool_calls must be a list"),
        (Chat([USER | {"tool_calls": [{}]}]), r"tool_calls\[0\] must be like"),
        (Chat([calling('{"a": ')]), "must be a JSON object"),
        (Chat([calling("[1]")]), "must be an object"),
        (Chat([calling("[" * 100_000)]), "must be a JSON object"),
        (Chat([calling(functools.reduce(lambda inner, _: {"a": inner}, range(40), 1))]), "limit of 32 levels"),
        (Chat([USER] * (limits.MAX_MESSAGES + 1)), "the limit is 10000"),
        (Chat([USER | {"content": "a" * 2**20}] * 9), r"limit of 8388608 characters at messages\[7\]"),
        (Chat([USER], tools=["f"]), r"tools\[0\] must be an object"),
        (Chat([USER], continue_final_message=True), "set add_generation_prompt to false"),
        (Chat([USER], add_generation_prompt="no"), "true or false"),
        (Chat([USER], chat_template_kwargs={"messages": []}), "cannot set messages"),
    ],
)
def test_a_malformed_chat_is_refused_with_the_cause(byte_level, chat, message):
    with pytest.raises(InvalidRequest, match=message):
        byte_level.encode_chat(chat)


KEYS = st.sampled_from(["type", "text", "function", "name", "arguments"])
VALUES = st.recursive(
    st.sampled_from([None, True, 1, "", "text", "{}"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=5,
)


def test_any_json_gives_ids_or_a_refusal():
    tokenizer, outcomes = with_template(cases.TEMPLATE), set()

    @settings(derandomize=True, deadline=None, database=None, max_examples=100)
    @given(st.sampled_from(["user", "assistant"]), VALUES, VALUES)
    def check(role, content, calls):
        try:
            outcomes.add(tokenizer.encode_chat(Chat([{"role": role, "content": content, "tool_calls": calls}]))[0])
        except InvalidRequest:
            outcomes.add("refused")

    check()
    assert outcomes == {1, "refused"}


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (cases.TEMPLATE, "no role is called robot"),
        ("{{ messages[0].content + 1 }}", "can only concatenate"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{% for _ in range(9000) %}{{ 'a' * 1000 }}{% endfor %}", "limit of 8388608 characters"),
    ],
    ids=["raise_exception", "type", "mutation", "internals", "size"],
)
def test_a_failing_template_refuses_the_request(template, message):
    with pytest.raises(InvalidRequest, match=message):
        with_template(template).encode_chat(Chat([USER | {"role": "robot"}]))


def test_a_message_that_the_template_drops_cannot_be_continued():
    with pytest.raises(InvalidRequest, match="leaves out the last message"):
        with_template("{{ messages[0].content }}").encode_chat(Chat([USER, USER], **cases.OPEN))


def test_a_model_without_a_template_says_what_to_do():
    with pytest.raises(InvalidRequest, match=r"no chat template.*--chat-template"):
        load_tokenizer(FIXTURES / "unigram").encode_chat(Chat([USER]))
