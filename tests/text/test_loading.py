import json
import re
import subprocess
import sys

import pytest
import tokenizers

from jaxserve.protocol import Chat, ConfigError, InvalidRequest, SamplingParams
from jaxserve.text import TOKENIZER_FILES, TextStream, load_tokenizer
from tests.text import cases
from tests.text.cases import FIXTURES, USER, write_folder

NAMED = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]


def rendered(folder, tools=None, **options):
    tokenizer = load_tokenizer(folder, **options)
    return tokenizer.decode(tokenizer.encode_chat(Chat([USER], tools)))


def test_truncation_padding_and_dropout_in_the_file_are_ignored(tmp_path, expected):
    saved = tokenizers.Tokenizer.from_file(str(FIXTURES / "byte_level" / "tokenizer.json"))
    saved.enable_truncation(4)
    saved.enable_padding(length=64)
    saved.model.dropout = 0.9
    tokenizer = load_tokenizer(write_folder(tmp_path, "byte_level", files={"tokenizer.json": saved.to_str()}))
    assert [tokenizer.encode(text) for text in cases.TEXTS] == expected["texts"]["byte_level"]["ids"]


def test_tokenizer_json_is_preferred_and_needs_no_config(tmp_path, expected):
    write_folder(tmp_path, "byte_level", files={"tokenizer.model": b"not read"})
    (tmp_path / "tokenizer_config.json").unlink()
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode(cases.TEXTS[1]) == expected["texts"]["byte_level"]["ids"][1]
    assert tokenizer.eos_token_ids == frozenset()


def test_template_files_come_before_the_config(tmp_path):
    assert rendered(write_folder(tmp_path, "byte_level", {"chat_template": "config"})) == "config"
    (tmp_path / "chat_template.json").write_text('{"chat_template": "json"}')
    assert rendered(tmp_path) == "json"
    (tmp_path / "chat_template.jinja").write_text("jinja\n")
    assert rendered(tmp_path) == "jinja"


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"chat_template": NAMED}},
        {"chat_template.json": {"chat_template": NAMED}},
        {"chat_template.jinja": "plain", "additional_chat_templates/tool_use.jinja": "tools"},
    ],
)
def test_a_chat_with_tools_takes_the_template_named_for_them(tmp_path, files):
    assert set(files) <= set(TOKENIZER_FILES)
    write_folder(tmp_path, "byte_level", files=files)
    assert (rendered(tmp_path), rendered(tmp_path, cases.TOOLS)) == ("plain", "tools")


def test_a_given_template_replaces_even_a_broken_one(tmp_path):
    files = {"chat_template.jinja": "{% if", "mine.txt": "{{ 2 }}", "mine.json": {"chat_template": "{{ 3 }}"}}
    write_folder(tmp_path, "byte_level", files=files)
    assert rendered(tmp_path, chat_template="{{ 1 }}") == "1"
    assert rendered(tmp_path, chat_template="{{ 1 }}" * 2000) == "1" * 2000  # too long to be a file's name
    assert rendered(tmp_path, chat_template=str(tmp_path / "mine.txt")) == "2"
    assert rendered(tmp_path, chat_template=str(tmp_path / "mine.json")) == "3"


def test_a_misspelt_template_file_is_not_taken_for_a_template():
    with pytest.raises(ConfigError, match=r"'chat\.jinja' is neither a file nor a Jinja template"):
        load_tokenizer(FIXTURES / "byte_level", chat_template="chat.jinja")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_give_the_same_tokenizer(tmp_path, encoding, expected):
    clean = load_tokenizer(cases.write_chat_folder(tmp_path, "tools"))
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_text(encoding="utf-8").replace("\n", "\r\n").encode(encoding))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode_chat(Chat(**cases.CHATS["tools"][2])) == expected["chats"]["tools"]
    assert tokenizer.identity == clean.identity


def test_identity_follows_content_and_not_place(tmp_path):
    folders = [write_folder(tmp_path / name, *spec) for name, spec in cases.FOLDERS.items()]
    identities = [load_tokenizer(folder).identity for folder in folders]
    identities.append(load_tokenizer(folders[0], chat_template="{{ 1 }}").identity)
    assert len(set(identities)) == len(identities)
    assert load_tokenizer(FIXTURES / "byte_level").identity == identities[0]


def test_identity_is_the_same_in_a_process_that_loads_neither_jax_nor_transformers():
    code = (
        "import sys; from jaxserve.text import load_tokenizer; print(load_tokenizer(sys.argv[1]).identity); "
        "assert not {'jax', 'transformers'} & set(sys.modules)"
    )
    folder = FIXTURES / "sentencepiece"
    printed = subprocess.check_output([sys.executable, "-c", code, folder], text=True, cwd=FIXTURES.parents[2])
    assert printed.strip() == load_tokenizer(folder).identity


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", "", "not a whole tokenizer"),
        ("tokenizer.json", '{"model": {"type": "BPE", "voc', "not a whole tokenizer"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tokenizer.json", b"\x80\x81", "not UTF-8"),
        ("tokenizer_config.json", '{"eos_token": ', "not valid JSON"),
        ("tokenizer_config.json", [], "not a JSON object"),
        ("tokenizer_config.json", {"eos_token": 2}, "2 is not a token"),
        ("tokenizer_config.json", {"legacy": "false"}, "legacy is 'false', not true or false"),
        ("tokenizer_config.json", {"additional_special_tokens": "<a>"}, "is not a list"),
        ("tokenizer_config.json", {"added_tokens_decoder": []}, "not an object"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"x": cases.added("<a>")}}, "not a whole number"),
        ("tokenizer_config.json", {"added_tokens_decoder": {"900": cases.added("<a>")}}, "next free id is 380"),
        ("tokenizer_config.json", {"chat_template": [1]}, "neither a string nor a list"),
        ("tokenizer_config.json", {"chat_template": "{{ a | nothing }}"}, "No filter named 'nothing'"),
        ("special_tokens_map.json", {"eos_token": {"lstrip": True}}, "is not a token"),
        ("added_tokens.json", {"<a>": None}, "not a whole number"),
        ("chat_template.json", {}, "no chat_template"),
        ("chat_template.jinja", "\n", "empty"),
        ("chat_template.jinja", "one\n{% if %}", "line 2"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, content, message):
    with pytest.raises(ConfigError, match=f"{re.escape(str(tmp_path / name))}.*{message}"):
        load_tokenizer(write_folder(tmp_path, "byte_level", files={name: content}), required=False)


def test_a_sentencepiece_model_cut_anywhere_is_refused(tmp_path):
    data = (FIXTURES / "sentencepiece" / "tokenizer.model").read_bytes()
    for size in [0, *range(5000, 5020), len(data) - 1]:
        (tmp_path / "tokenizer.model").write_bytes(data[:size])
        with pytest.raises(ConfigError, match=r"tokenizer\.model .* not a whole SentencePiece model"):
            load_tokenizer(tmp_path)


def test_a_dangling_link_is_reported(tmp_path):
    (tmp_path / "tokenizer.json").symlink_to(tmp_path / "gone")
    with pytest.raises(ConfigError, match=r"tokenizer\.json .* No such file"):
        load_tokenizer(tmp_path, required=False)


def test_a_decoder_that_cannot_stream_is_refused(tmp_path):
    saved = json.loads((FIXTURES / "byte_level" / "tokenizer.json").read_bytes())
    saved["decoder"] = {"type": "WordPiece", "prefix": "##", "cleanup": True}
    with pytest.raises(ConfigError, match="its decoder is WordPiece"):
        load_tokenizer(write_folder(tmp_path, "byte_level", files={"tokenizer.json": saved}))


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"no tokenizer\.json or tokenizer\.model"):
        load_tokenizer(tmp_path)


def test_a_model_that_needs_no_tokenizer_takes_ids_and_gives_no_text(tmp_path):
    tokenizer = load_tokenizer(tmp_path, required=False)
    with pytest.raises(InvalidRequest, match="send token ids"):
        tokenizer.encode("hi")
    with pytest.raises(InvalidRequest, match="send token ids"):
        tokenizer.encode_chat(Chat([USER]))
    stream = TextStream(tokenizer, [1, 2], SamplingParams())
    assert [tokenizer.decode([1, 2]), tokenizer.token_text(1), stream.push(3), stream.finish()] == [""] * 4
