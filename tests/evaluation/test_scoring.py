"""The three kinds of score, against sums made by hand and against transformers."""

import math
from dataclasses import replace

import pytest

from jaxserve import evaluate
from jaxserve.evaluation import scoring
from jaxserve.evaluation.passes import windows
from jaxserve.protocol import (
    ConfigError,
    DeadlineExceeded,
    GenerationFailed,
    InvalidRequest,
    JaxserveError,
    Origin,
    Unavailable,
)
from jaxserve.protocol.frontend import Frontend
from tests import references
from tests.evaluation.models import Recorded, Words
from tests.scripted import ScriptedBackend, ScriptedEncoder

USER = [{"role": "user", "content": "Hi"}]


def test_perplexity_is_over_all_tokens_and_not_a_mean_of_texts(score):
    scores = score({"text": "\x03\x06!"}, {"text": "\x06"}).overall  # 1 + 2 + 11, and 2, after BOS
    assert scores.tokens == 4
    assert scores.metrics == pytest.approx({"perplexity": math.exp(16 / 4), "bits_per_byte": 16 / math.log(2) / 4})


def test_without_bos_the_first_token_and_its_bytes_are_left_out(score):
    (result,) = score({"text": "où est café"}, backend=Words({"où": 50, " est": 2, " café": 3})).examples
    assert (result.logprobs, result.tokens, result.bytes) == ([-5], 2, 10)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi there", "text": "one two"},
        {"messages": USER, "text": "one two"},
        {"messages": [*USER, {"role": "assistant", "content": "one two"}]},
    ],
)
def test_a_prompt_is_read_and_not_scored(score, row):
    (result,) = score(row, backend=Words({"one": 2, " one": 2, " two": 3}, cost=100)).examples
    assert (result.logprobs, result.tokens) == ([-5], 2)


def test_a_text_longer_than_the_context_is_scored_in_windows(score):
    backend = Words({f" w{n}": n for n in range(9)}, max_model_len=5)
    report = score({"text": " ".join(f"w{n}" for n in range(9))}, backend=backend)
    sent = sorted(request.prompt_token_ids for request in backend.requests)
    assert sent == [(0, 1, 2, 3), (2, 3, 4, 5), (4, 5, 6, 7), (5, 6, 7, 8)]
    assert (report.window, report.examples[0].logprobs, report.examples[0].tokens) == (4, [-36], 8)


def test_windows_score_every_token_once_with_half_a_window_before_it():
    for length, start, size in [(n, s, w) for n in range(2, 20) for s in range(1, n) for w in range(2, 9)]:
        spans = list(windows(length, start, size))
        assert [token for _, first, end in spans for token in range(first, end)] == list(range(start, length))
        assert all(end - begin <= size and first - begin >= min(first, size / 2) for begin, first, end in spans)


def test_a_long_choice_can_lose_on_likelihood_and_win_per_character(score):
    (result,) = score({"prompt": "It is", "choices": ["no", "very much so"], "answer": 1}, backend=Words()).examples
    assert result.logprobs == [-1, -3]  # per character, -1/2 and -3/12
    assert result.correct == {"accuracy": False, "accuracy_norm": True}
    assert result.outputs == {"accuracy": "no", "accuracy_norm": "very much so"}


@pytest.mark.parametrize(
    ("row", "logprobs"),
    [
        ({"prompt": "It is", "choices": ["red", "blue"]}, [-2, -3]),
        ({"prompt": "It is ", "choices": ["red", "blue"]}, [-2, -3]),  # the space belongs to the next token
        ({"prompt": "It is", "choices": [" red", " blue"]}, [-2, -3]),
        ({"prompt": "It is blu", "choices": ["e", "!"], "separator": ""}, [-3, -5 - 7]),  # both from " blu" on
        ({"messages": [*USER, {"role": "assistant", "content": "It is"}], "choices": ["red", "blue"]}, [-2, -3]),
        ({"messages": USER, "choices": ["red", "blue"]}, [-11, -13]),
    ],
)
def test_a_choice_is_tokenized_with_its_prompt(score, row, logprobs):
    backend = Words({" red": 2, " blue": 3, " blu": 5, "!": 7, "red": 11, "blue": 13}, cost=100)
    assert score(row | {"answer": 0}, backend=backend).examples[0].logprobs == logprobs


@pytest.mark.parametrize(
    ("options", "answer", "right", "wrong"),
    [
        ({}, ["New York", "NYC"], [' "new  YORK".', "**ＮＹＣ**"], ["New York City", "", "NewYork"]),
        ({}, -3.5, ["-3.5."], ["3.5", "-35"]),
        ({}, True, ["True"], ["1"]),
        ({"normalize": "strip"}, "Paris", [" Paris\n"], ["paris", "Paris."]),
        ({"normalize": "squad"}, "U.S. Navy", ["the US navy!"], ["theUS navy"]),
        ({"normalize": "number"}, 1200, ["3 * 400 = $1,200.00.", "900-1200"], ["1200 or 12", "-1200", "120", "many"]),
        ({"normalize": "number"}, "-0.5", ["x = -.50", "\N{MINUS SIGN}0.5"], ["0.5"]),
        ({"extract": r"is \((\w)\)"}, "B", ["It is (A). No, it is (B)."], ["B", "is (B), is (C)"]),
    ],
)
def test_answers_match_as_their_normalizer_says(score, options, answer, right, wrong):
    answers = {f"q{index}": output for index, output in enumerate(right + wrong)}
    report = score(*({"prompt": q, "answer": answer} | options for q in answers), backend=Words(answers=answers))
    assert [each.correct["exact_match"] for each in report.examples] == [True] * len(right) + [False] * len(wrong)
    assert report.overall.metrics == {"exact_match": len(right) / len(answers)}


def test_answers_are_greedy_and_only_a_plain_prompts_ends_with_its_line(score):
    rows = [{"prompt": "Q"}, {"messages": USER}, {"prompt": "Q", "stop": [], "max_tokens": 3}]
    score(*(row | {"answer": "A"} for row in rows), backend=(backend := Words()), max_tokens=9, priority=4)
    sent = [(r.sampling.temperature, r.sampling.stop, r.sampling.max_tokens, r.priority) for r in backend.requests]
    assert sent == [(0, ("\n",), 9, 4), (0, (), 9, 4), (0, (), 3, 4)]


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"prompt": "a b c", "answer": "d", "max_tokens": 3}, {}, "3 tokens and max_tokens=3 pass max_model_len=5"),
        ({"prompt": "a b c", "choices": ["d", "e f"], "answer": 0}, {}, "choice has 5 tokens"),
        ({"prompt": "a", "choices": ["b", "c"], "answer": 0, "separator": ""}, {}, "shares its first token"),
        ({"text": "word"}, {}, "none can be scored"),
        ({"text": "a b c d e f"}, {"window": 6}, "--window 4 or less"),
    ],
)
def test_an_example_that_the_model_cannot_take_stops_the_run_before_it_starts(score, row, options, message):
    with pytest.raises(InvalidRequest, match=f"^suite.jsonl, line 2: .*{message}"):
        score({"text": "a b"}, row, backend=(backend := Words(max_model_len=5)), **options)
    assert backend.requests == []


def test_a_full_queue_is_waited_out_and_concurrency_is_bounded(score):
    crowded, roomy = ScriptedBackend(capacity=1), ScriptedBackend(delay=0.002)
    crowded.retry_after = 0
    assert score(*[{"text": "\x03"}] * 4, backend=crowded).overall.metrics["perplexity"] == pytest.approx(math.e)
    assert crowded.refused
    score(*[{"text": "a"}] * 6, backend=roomy, max_concurrency=2)
    assert roomy.peak == 2


@pytest.mark.parametrize(("error", "tries"), [(Unavailable("gone"), 3), (GenerationFailed("not finite"), 1)])
def test_a_request_that_fails_is_an_error_and_never_a_wrong_answer(score, monkeypatch, error, tries):
    monkeypatch.setattr(scoring, "OUTAGE_WAITS", (0, 0))
    (backend := ScriptedBackend()).fail_at = (0, error)
    with pytest.raises(type(error), match=f"line 1: {error}"):
        score({"prompt": "Q", "answer": "A"}, backend=backend)
    assert len(backend.requests) == tries


def test_a_request_that_hangs_times_out(score):
    (backend := ScriptedBackend()).hold_at = 0
    with pytest.raises(DeadlineExceeded, match=r"line 1: no answer within 0\.02 s"):
        score({"text": "a"}, backend=backend, timeout=0.02)
    assert backend.active == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [({"prompt_logprobs": None}, "lacks finite log-prob"), ({"origin": Origin("other", (1, 2))}, "another tokenizer")],
)
def test_a_reply_that_is_not_about_the_text_is_refused(score, change, message):
    class Altered(Words):
        async def generate(self, request):
            async for event in super().generate(request):
                yield replace(event, **change)

    with pytest.raises(JaxserveError, match=message):
        score({"text": "a b"}, backend=Altered())


def test_mistaken_calls_are_named(score):
    with pytest.raises(ConfigError, match="is an encoder"):
        score({"text": "a"}, backend=ScriptedEncoder())
    with pytest.raises(ConfigError, match="did you mean window"):
        score({"text": "a"}, windw=4)
    with pytest.raises(ConfigError, match="takes an LLM or a Client"):
        evaluate("a/model", "suite.jsonl")


def replayed(folder):
    return Frontend(Recorded(folder, references.load("llama3")["cases"]))


def computed(folder):
    from tests.engines import lazy_llm

    return lazy_llm(folder, dtype="float32")


@pytest.mark.parametrize("model", [replayed, pytest.param(computed, marks=pytest.mark.slow)])
def test_with_a_real_tokenizer_the_scores_are_those_of_transformers(checkpoint, suite, model):
    short, _, long = references.load("llama3")["cases"]
    with model(checkpoint("llama3")) as llm:
        asked = len(llm.tokenize("The capital of"))
        choice = {"prompt": "The capital of ", "choices": ["France is", "Spain is"], "answer": 0}
        report = evaluate(llm, suite({"text": long["prompt"]}, choice))
    expected = math.exp(-sum(long["prompt_logprobs"][1:]) / (len(long["prompt_logprobs"]) - 1))
    assert report.overall.metrics["perplexity"] == pytest.approx(expected, rel=1e-4)
    assert report.examples[1].logprobs[0] == pytest.approx(sum(short["prompt_logprobs"][asked:]), abs=1e-3)
