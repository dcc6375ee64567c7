"""Reading a suite."""

import gzip
import json
import re

import pytest

from jaxserve.evaluation import suite as suites
from jaxserve.evaluation.settings import EvalSettings
from jaxserve.protocol import ConfigError

TEXT, ASKED = {"text": "café au lait"}, {"prompt": "Q", "answer": "A"}
CHOICE = {"prompt": "Q", "choices": ["x", "y", "A"], "answer": 0}


def read(path, **settings):
    return suites.read_suite(path, EvalSettings(**settings))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ('{"text": "a",}', "not valid JSON"),
        ("[1]", "must be a JSON object"),
        ({"prompt": "Q", "target": "A"}, "nothing says what to score.*'prompt', 'target'"),
        ({"question": "Q", "answer": "A"}, "the prompt is missing.*'question'"),
        ({"prompt": "Q", "chioces": ["a", "b"], "answer": 0}, "did you mean choices"),
        ({"text": " "}, "text is empty"),
        ({"text": 5}, "text must be a string, got 5"),
        ('{"text": "\\ud800"}', "not valid Unicode"),
        (TEXT | {"stop": "."}, "stop does not apply to perplexity"),
        (ASKED | TEXT, "text does not apply to exact match"),
        (ASKED | {"messages": []}, "both prompt and messages"),
        (ASKED | {"answer": []}, "the answer is missing"),
        (ASKED | {"answer": "?!"}, "leaves nothing of the answer"),
        (ASKED | {"normalize": "lower"}, "one of basic, strip, squad, number, got 'lower'"),
        (ASKED | {"extract": "("}, "not a regular expression"),
        (ASKED | {"max_tokens": 0}, "max_tokens must be an integer"),
        ({"messages": [{"content": "Hi"}], "answer": "A"}, r"messages\[0\].role"),
        (CHOICE | {"answer": 3}, "index from 0 to 2 unquoted, got 3"),
        (CHOICE | {"answer": True}, "got True"),
        (CHOICE | {"answer": "1"}, "unquoted, got '1'"),
        (CHOICE | {"choices": ["x"]}, "at least 2"),
        (CHOICE | {"choices": [1, 2]}, r"choices\[0\] must be a string"),
    ],
)
def test_a_malformed_line_is_named_with_its_cause(suite, row, message):
    with pytest.raises(ConfigError, match=f"^suite.jsonl, line 3: .*{message}"):
        read(suite(TEXT, "", row))


def test_the_first_ten_faults_are_listed_together(suite):
    with pytest.raises(ConfigError) as refusal:
        read(suite(*["{}"] * 12))
    assert re.findall(r"line (\d+):", str(refusal.value)) == [str(line) for line in range(1, 11)]
    assert str(refusal.value).endswith("and 2 more lines")


@pytest.mark.parametrize(("answer", "right"), [(1, (1,)), (1.0, (1,)), ("y", (1,)), ("B", (1,)), (["A", 0], (0, 2))])
def test_a_right_choice_is_an_index_or_else_a_text_or_else_a_letter(suite, answer, right):
    assert read(suite(CHOICE | {"answer": answer})).examples[0].right == right


def test_a_suite_is_its_content_however_it_is_saved(suite, tmp_path):
    digest, text = read(suite(TEXT, ASKED)).digest, '{"answer":"A","prompt":"Q","id":7}\n\n{"text":"café au lait"}'
    forms = [text.encode("utf-8-sig"), text.replace("\n", "\r\n").encode("utf-16"), gzip.compress(text.encode())]
    for data in [*forms, json.dumps([ASKED | {"choices": None}, TEXT], indent=2).encode()]:
        (path := tmp_path / "other.json").write_bytes(data)
        assert read(path).digest == digest
    path.write_bytes(text.encode("cp1252"))
    assert read(path, encoding="cp1252").digest == digest
    with pytest.raises(ConfigError, match=r"line 3: .*--encoding"):
        read(path)


@pytest.mark.parametrize(
    "change", [{"prompt": "R"}, {"answer": "B"}, {"task": "t"}, {"stop": "."}, {"max_tokens": 9}, {"extract": "."}]
)
def test_whatever_can_change_a_score_changes_the_digest(suite, change):
    assert read(suite(ASKED)).digest != read(suite(ASKED | change)).digest


@pytest.mark.parametrize("limit", ["MAX_EXAMPLES", "MAX_SUITE_CHARS", "MAX_TASKS"])
def test_a_suite_has_limits(suite, monkeypatch, limit):
    monkeypatch.setattr(suites, limit, 1)
    with pytest.raises(ConfigError, match=r"limit (of|is) 1\b"):
        read(suite(TEXT, TEXT | {"task": "other"}))


def test_a_data_frames_gaps_and_floats_and_a_macs_accents_change_nothing(suite):
    typed = ASKED | {"task": "caf\xe9", "answer": "\xe9", "max_tokens": 8}
    exported = ASKED | {
        "task": "cafe\u0301",
        "answer": "e\u0301",
        "max_tokens": 8.0,
        "choices": float("nan"),
        "id": 1.0,
    }
    assert read(suite(exported)).digest == read(suite(typed)).digest


def test_unused_keys_and_tasks_that_look_alike_are_warned_of(suite, caplog):
    read(suite(TEXT | {"task": "Sums", "url": "", "metadata": {}}, TEXT | {"task": "sums."}))
    assert caplog.messages == [
        "suite.jsonl has the tasks 'Sums' and 'sums.', which are scored apart",
        "suite.jsonl has keys that are not used: 'url'",
    ]


def test_an_empty_suite_is_refused(suite):
    with pytest.raises(ConfigError, match="has no examples"):
        read(suite(""))


def test_the_example_suite_and_the_manuals_lines_have_every_kind(pytestconfig, suite):
    root = pytestconfig.rootpath
    (manual,) = re.findall(r"```jsonl\n(.*?)```", (root / "docs/eval.md").read_text(), re.DOTALL)
    for path in (root / "configs/eval/smoke.jsonl", suite(manual)):
        assert {example.kind for example in read(path).examples} == {"perplexity", "exact_match", "multiple_choice"}
