"""Tokenizer folders, texts and chats. `record.py` saves what transformers makes of them in `expected.json`."""

import json
import shutil
from pathlib import Path

FIXTURES = Path(__file__).parent / "fixtures"
EXPECTED = Path(__file__).parent / "expected.json"
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

TEXTS = [
    "",
    "Hello there! The ferry leaves at 7.",
    " one space first,  two inside,   three, and one last ",
    "def total(items):\n\treturn 12345\r\n\n",
    "你好，世界 🙂🦜 café Straße",
    "<s>the answer</s> and<unk>more </s>",
    "<|im_start|>user\n<think> the <think>rest<|im_end|>",
    "one <tool> two<end>three <pad>",
]


def added(content, **flags):
    return {"content": content, "lstrip": False, "rstrip": False, "normalized": False, "special": False} | flags


# Name: (fixture, changes to its tokenizer_config.json, more JSON files)
FOLDERS = {
    "byte_level": ("byte_level", {}, {}),
    "byte_level-added": (
        "byte_level",
        {
            "added_tokens_decoder": {"380": added("<tool>", lstrip=True), "381": added("<end>", special=True)},
            "eos_token": "<end>",
            "pad_token": "<pad>",
            "add_eos_token": True,
        },
        {},
    ),
    "metaspace": ("metaspace", {}, {}),
    "metaspace-legacy": ("metaspace", {"legacy": True}, {}),
    "metaspace-as-saved": ("metaspace", {"tokenizer_class": "PreTrainedTokenizerFast", "add_bos_token": False}, {}),
    "sentencepiece": ("sentencepiece", {}, {}),
    "sentencepiece-legacy": ("sentencepiece", {"legacy": True}, {}),
    "sentencepiece-eos": ("sentencepiece", {"add_bos_token": False, "add_eos_token": True}, {}),
    "sentencepiece-no-space": ("sentencepiece", {"add_prefix_space": False}, {}),
    "sentencepiece-added": (
        "sentencepiece",
        {
            "added_tokens_decoder": {"420": added("<tool>", rstrip=True), "421": added("<end>", special=True)},
            "eos_token": "<end>",
        },
        {},
    ),
    "sentencepiece-side-files": (
        "sentencepiece",
        {},
        {
            "added_tokens.json": {"<end>": 421, "<tool>": 420},
            "special_tokens_map.json": {"eos_token": added("<end>"), "pad_token": "<pad>"},
        },
    ),
}


def write_folder(folder, fixture, changes=None, files=None):
    """A copy of a fixture. Each of `files` is text, bytes, or a value to save as JSON."""
    shutil.copytree(FIXTURES / fixture, folder, dirs_exist_ok=True)
    config = json.loads((folder / "tokenizer_config.json").read_text()) | (changes or {})
    for name, value in ({"tokenizer_config.json": config} | (files or {})).items():
        text = value if isinstance(value, str | bytes) else json.dumps(value)
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


TEMPLATE = """\
{{ bos_token }}
{% set state = namespace(turns=0) %}
{% if strftime_now('%Y') | int > 2000 %}
It is {{ strftime_now('100%%') }} today, in {{ place | default('the harbour') }}.
{% endif %}
{% if tools is not none %}
{{ tools | tojson }}
{{ tools[0] | tojson(indent=2, sort_keys=True) }}
{% endif %}
{% for message in messages %}
    {% if message.role == 'skip' %}{% continue %}{% elif message.role == 'end' %}{% break %}{% endif %}
    {% if message.role not in ['user', 'assistant', 'tool'] %}
        {{ raise_exception('no role is called ' + message.role) }}
    {% endif %}
    {% set state.turns = state.turns + 1 %}
    {% if message.role == 'assistant' %}
        {% generation %}
assistant: {{ message.content }}
            {%- if 'tool_calls' in message %}
                {%- for call in message.tool_calls %} {{ call.function.name }}{{ call.function.arguments | tojson }}
                {%- endfor %}
            {%- endif %}{{ eos_token }}
        {% endgeneration %}
    {% else %}
{{ message.role }} {{ state.turns }}: {{ message.content + '.' }}
    {% endif %}
{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}
"""
USER = {"role": "user", "content": "Hello there!\nWhat is the weather?"}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "<Zürich> & 'more'"}}]
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"where": "Zürich", "days": 2}}}
OPEN = {"continue_final_message": True, "add_generation_prompt": False}

# Name: (fixture, a chat_template.jinja or None for the fixture's own, the fields of a Chat)
CHATS = {
    "chatml": ("byte_level", None, {"messages": [USER]}),
    "closed": ("byte_level", None, {"messages": [USER], "add_generation_prompt": False}),
    "bos-metaspace": ("metaspace", None, {"messages": [USER]}),
    "bos-sentencepiece": ("sentencepiece", None, {"messages": [USER]}),
    "turns": ("sentencepiece", None, {"messages": [USER, {"role": "assistant", "content": "Cold."}, USER]}),
    "open": ("byte_level", None, {"messages": [USER, {"role": "assistant", "content": "It is "}], **OPEN}),
    "open-trimmed": ("metaspace", None, {"messages": [USER, {"role": "assistant", "content": "It is "}], **OPEN}),
    "loop-controls": (
        "metaspace",
        TEMPLATE,
        {"messages": [USER, USER | {"role": "skip"}, USER, USER | {"role": "end"}, USER]},
    ),
    "kwargs": ("metaspace", TEMPLATE, {"messages": [USER], "chat_template_kwargs": {"place": "the mountains"}}),
    "tools": (
        "metaspace",
        TEMPLATE,
        {
            "messages": [
                USER,
                {"role": "assistant", "content": "", "tool_calls": [CALL]},
                {"role": "tool", "content": "snow"},
                {"role": "assistant", "content": "Snow."},
            ],
            "tools": TOOLS,
        },
    ),
}


def write_chat_folder(folder, name):
    fixture, template, _ = CHATS[name]
    return write_folder(folder, fixture, files={"chat_template.jinja": template} if template else None)
