"""Chats, scores, embeddings and OpenAI batch lines; the dry run; the commands."""

import json
from pathlib import Path

import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

from jaxserve import SamplingParams, run_batch
from jaxserve.protocol import ConfigError
from tests.api.serving import serving
from tests.batch.jobs import Seeded, answer, expected, numbered, read, row_seed, run, write
from tests.engines import SMALL, lazy_llm
from tests.scripted import BOS, ScriptedBackend, ScriptedEncoder

pytestmark = pytest.mark.usefixtures("here")
HI = [{"role": "user", "content": "Hi"}]


def line(name, url, **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "gpt-4o-mini", **body}}


def test_a_system_message_goes_to_rows_that_have_none():
    own = [{"role": "system", "content": "Mine"}, *HI]
    run(
        write("in.jsonl", [{"prompt": "Hi"}, {"messages": HI}, {"messages": own}]),
        "out.jsonl",
        b := Seeded(),
        system="S",
    )
    assert sorted(b.prompts[1:]) == ['<system>"Mine"<user>"Hi"', '<system>"S"<user>"Hi"', '<system>"S"<user>"Hi"']


@pytest.mark.parametrize(
    ("backend", "settings", "named"),
    [
        (ScriptedBackend(has_template=False), {"chat": True}, "no row can run .* no chat template"),
        (ScriptedEncoder(), {}, "cannot generate; give --task embed or classify or score"),
        (Seeded(), {"task": "embed"}, "cannot embed"),
        (Seeded(), {"task": "embed", "temperature": 0}, "does not apply to the task embed"),
        (Seeded(), {"top_p": 2}, "top_p must be"),
        (Seeded(), {"shard": "3/3"}, "I from 0 to N-1"),
        (Seeded(), {"retry_faild": True}, "did you mean retry_failed"),
        (Seeded(), {"dtype": "float32"}, "running already"),
    ],
)
def test_settings_with_which_no_row_could_run_are_refused(backend, settings, named):
    with pytest.raises(ConfigError, match=named):
        run(write("in.jsonl", numbered(2)), "out.jsonl", backend, **settings)
    assert not Path("out.jsonl.progress").exists()


def test_a_language_model_scores_the_completion_or_else_the_prompt():
    rows = [{"prompt": "ab", "completion": "cd"}, {"prompt": "ab"}]
    run(write("in.jsonl", rows), "out.jsonl", ScriptedBackend(), task="score")
    assert [(row["score"], row["prompt_tokens"], row["completion_tokens"]) for row in read("out.jsonl")] == [
        (-99 / 3 - 100 / 3, 3, 2),
        (-97 / 3 - 98 / 3, 1, 2),
    ]


def test_an_encoder_takes_rows_together_and_one_bad_row_fails_alone():
    rows = [{"text": "ab" if index != 70 else "x" * 99} for index in range(100)]
    run(write("in.jsonl", rows), "out.jsonl", backend := ScriptedEncoder(), task="embed", template="{text}")
    results = read("out.jsonl")
    assert results.pop(70)["error"] == "in.jsonl, line 71: an input has 100 tokens; give 1 to 64"
    assert [row["embedding"] for row in results] == [[1, BOS, ord("b"), -1]] * 99
    assert len(backend.encodings) < 20
    run("in.jsonl", "labels.jsonl", backend, task="classify", template="{text}", truncate_prompt_tokens=-1)
    assert [(row["text"], row["probs"]) for row in read("labels.jsonl")[69:71]] == [
        ("short", [0.75, 0.25]),
        ("long", [0.25, 0.75]),
    ]
    run(write("pairs.jsonl", [{"query": "a b", "document": "b c"}]), "scores.jsonl", backend, task="score")
    assert read("scores.jsonl")[0]["score"] == 0.5


def test_openai_lines_give_openai_results_that_are_the_same_on_every_run():
    lines = [
        line("chat", "/v1/chat/completions", messages=HI, max_tokens=4),
        line("text", "/v1/completions", prompt=["a", "b"], seed=3),
        line("response", "/v1/responses", input="Hi"),
        line("bad", "/v1/chat/completions", messages=HI, temperature=-1),
        line("stream", "/v1/completions", prompt="a", stream=True),
        line("nowhere", "/v1/files"),
    ]
    backend = Seeded()
    for name in ("out.jsonl", "again.jsonl"):
        status = run(write("in.jsonl", lines), name, backend)
    assert Path("out.jsonl").read_bytes() == Path("again.jsonl").read_bytes()
    chat, text, response, *failed = results = read("out.jsonl")
    assert [result["custom_id"] for result in results] == [each["custom_id"] for each in lines]
    assert (status.errors, status.completion_tokens) == (3, 4 + 16 + 8)
    content = ChatCompletion.model_validate(chat["response"]["body"]).choices[0].message.content
    assert content == answer(row_seed("chat"), '<user>"Hi"', 4)
    assert [each.text for each in Completion.model_validate(text["response"]["body"]).choices] == [
        answer(3, p) for p in "ab"
    ]
    assert response["response"]["body"]["output"][0]["content"][0]["text"] == answer(row_seed("response"), '<user>"Hi"')
    for number, (result, cause) in enumerate(zip(failed, ("temperature", "stream", "url"), strict=True), 4):
        assert result["response"]["status_code"] == 400
        assert result["error"]["message"].startswith(f"in.jsonl, line {number}: {cause}")
    run(write("in.jsonl", [line("e", "/v1/embeddings", input="ab")]), "embedded.jsonl", ScriptedEncoder())
    body = read("embedded.jsonl")[0]["response"]["body"]
    assert CreateEmbeddingResponse.model_validate(body).data[0].embedding == [1, BOS, ord("b"), -1]


def test_a_dry_run_counts_and_checks_but_runs_and_writes_nothing(here):
    rows = [{"prompt": "abc"}, {"prompt": "x" * 4090}, {"prompt": "x" * 5000}, {"prompt": "a", "top_k": "many"}, {}]
    status = run(write("in.jsonl", rows), "out.jsonl", backend := Seeded(), dry_run=True, max_tokens=10)
    assert (status.rows, status.errors, status.prompt_tokens, status.completion_tokens) == (5, 3, 4 + 4091, 10 + 5)
    assert (backend.requests, [path.name for path in here.iterdir()]) == ([], ["in.jsonl"])


def test_the_commands_report_and_exit_as_documented(jaxserve):
    rows = numbered(6)
    write("in.jsonl", [*rows, {"prompt": "NAN"}])
    with serving(Seeded()) as server:
        command = ("batch", "in.jsonl", "out.jsonl", "--server", server.address)
        assert jaxserve(*command, "--max-error-rate", 0).status == 3
        done = jaxserve(*command)
        assert (done.status, done.out[:41]) == (0, "finished: 7 of 7 rows, 1 error; 94 prompt")
        assert jaxserve(*command, "--seed", 1).status == 4
        assert jaxserve(*command, "--dtype", "float32").status == 1
        for index in range(2):
            jaxserve(
                "batch",
                "in.jsonl",
                f"s{index}.jsonl",
                "--server",
                server.address,
                "--shard",
                f"{index}/2",
                "--limit",
                6,
            )
    assert jaxserve(*command, "--max-outage", 0).status == 75
    assert json.loads(jaxserve("batch-status", "out.jsonl", "--json").out)["errors"] == 1
    assert jaxserve("batch-merge", "s1.jsonl", "s0.jsonl", "all.jsonl").status == 0
    assert read("all.jsonl") == expected(rows)


def test_a_real_engine_gives_a_row_what_generate_gives_it(checkpoint):
    rows = [{"id": index, "prompt_token_ids": [5, 9, 7 + index]} for index in range(6)]
    with lazy_llm(checkpoint("llama3"), dtype="float32") as llm:
        run_batch(llm, write("in.jsonl", rows), "out.jsonl", max_tokens=6, temperature=1, logprobs=0)
        run_batch(llm, "in.jsonl", "behind.jsonl", max_tokens=6, temperature=1, logprobs=0, priority=2**31 - 1)
        params = [SamplingParams(max_tokens=6, logprobs=0, seed=row_seed(row["id"])) for row in rows]
        outputs = llm.generate([{"prompt_token_ids": row["prompt_token_ids"]} for row in rows], params)
    assert Path("behind.jsonl").read_bytes() == Path("out.jsonl").read_bytes()
    for row, (sample,) in zip(read("out.jsonl"), (output.outputs for output in outputs), strict=True):
        pairs = zip(sample.token_ids, sample.logprobs, strict=True)
        assert [(at[0]["token_id"], at[0]["logprob"]) for at in row["logprobs"]] == [
            (t, at[t].logprob) for t, at in pairs
        ]
        assert row["text"] == sample.text


@pytest.mark.slow
def test_a_model_given_by_name_runs_in_a_process_of_its_own(checkpoint):
    write("in.jsonl", [{"prompt_token_ids": [5, 9, 7]}])
    settings = SMALL | {"max_tokens": 3, "ignore_eos": True}
    for dry_run in (True, False):
        status = run_batch(checkpoint("llama3"), "in.jsonl", "out.jsonl", dry_run=dry_run, **settings)
        assert (status.prompt_tokens, status.completion_tokens, status.errors) == (3, 3, 0)
