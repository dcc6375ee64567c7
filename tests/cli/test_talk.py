"""`jaxserve generate` and `jaxserve chat`, and what every command does with bad input."""

import json
import signal

import pytest

from jaxserve.cli import terminal
from jaxserve.cli.reference import REGENERATE, render
from jaxserve.protocol import GenerationFailed, SamplingParams
from tests.scripted import BOS, SEED, script, wait_until


def test_generate_prints_only_the_answer_and_passes_on_each_flag(jaxserve, address, backend):
    flags = "--max-tokens 5 --temperature 0 --top_k 3 --top-p 0.5 --min-p 0.1 --repetition-penalty 1.5 --seed 0"
    status, out, err = jaxserve("generate", "--server", address, "a_c", *flags.split(), "--stop=x_y", "--stop", "z")
    assert (status, out) == (0, "efghi\n")
    assert "seed 0, cut off by its length" in err
    assert backend.requests[0].prompt_token_ids == (BOS, *b"a_c")
    assert backend.requests[0].sampling == SamplingParams(
        max_tokens=5, temperature=0, top_k=3, top_p=0.5, min_p=0.1, repetition_penalty=1.5, seed=0, stop=["x_y", "z"]
    )


def test_generate_prints_json_of_a_chat(jaxserve, address):
    result = json.loads(jaxserve("generate", "--server", address, "Hi", "--chat", "--json", "--max-tokens", 2).out)
    assert bytes(result["prompt_token_ids"]) == b'<user>"Hi"'
    assert (result["outputs"][0]["text"], result["outputs"][0]["finish_reason"], result["seed"]) == (
        "kl",
        "length",
        SEED,
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_prompt_on_standard_input_is_read_as_any_editor_saves_it(jaxserve, address, backend, encoding):
    jaxserve("generate", "--server", address, "-", "--max-tokens", 1, stdin="é\r\nb".encode(encoding))
    assert backend.requests[0].prompt_token_ids == (BOS, *"é\nb".encode())


def test_chat_remembers_until_it_is_reset(jaxserve, address, backend):
    typed = b"one\n\ntwo\n/reset\nthree\n/exit\nfour\n"
    status, out, _ = jaxserve("chat", "--server", address, "--system", "s", "--max-tokens", 2, stdin=typed)
    answers = out.splitlines()
    assert (status, len(answers), answers[0]) == (0, 3, script(len('<system>"s"<user>"one"'), 2))
    assert [[message["content"] for message in chat.messages] for chat in backend.chats[1:]] == [
        ["s", "one"],
        ["s", "one", answers[0], "two"],
        ["s", "three"],
    ]


def test_chat_says_at_once_that_a_model_has_no_template(jaxserve, address, backend):
    backend.has_template = False
    assert jaxserve("chat", "--server", address) == (1, "", "error: the model has no chat template\n")


def test_a_failure_in_mid_answer_keeps_the_text_so_far(jaxserve, address, backend):
    backend.fail_at = 2, GenerationFailed("no finite logit\x1b[2J")
    assert jaxserve("generate", "--server", address, "abc") == (1, "ef\n", "error: no finite logit\\x1b[2J\n")


def test_ctrl_c_ends_generate_and_its_request(spawn, address, backend):
    backend.hold_at = 2
    process = spawn("generate", "--server", address, "abc")
    assert process.stdout.read(2) == "ef"
    process.send_signal(signal.SIGINT)
    assert process.finish() != 0
    wait_until(lambda: backend.cancelled == 1)


def test_control_characters_are_spelled_out_for_a_terminal():
    assert terminal.printable("a\x1b]0;x\x07\r\n\té") == "a\\x1b]0;x\\x07\\x0d\n\té"


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("serve", "no model is named"),
        ("serve m --port 70000", "port must be an integer from 0 to 65535, got 70000"),
        ("serve m --grace-period nan", "grace_period must be a number"),
        ("serve m --dtype int3", "dtype must be one of auto, bfloat16"),
        ("serve m --max-num-seqs 0", "max_num_seqs must be an integer"),
        ("serve m --mesh tensor=2 --tensor-parallel-size 2", "both set the mesh"),
        ("serve m --demo --api-key k", "--demo"),
        ("serve m --config missing.yaml", "cannot read the config file missing.yaml"),
        ("generate hello", "expected MODEL and PROMPT, got one argument"),
        ("generate m two words", "put the prompt in quotes"),
        ("generate m hi --temperature nan", "temperature must be a number from 0 up to 100, got nan"),
        ("generate m hi --max-tokens 0", "max_tokens must be an integer from 1"),
        ("generate m hi --api-key k", "--api-key is for a running server"),
        ("generate m hi --server SERVER", "model 'm' is not served here"),
        ("generate hi --server SERVER --dtype float32", "leave out --dtype"),
        ("generate hi --server localhost", "must be HOST:PORT"),
        ("generate hi --server SERVER --ca-file missing.pem", "cannot read ca_file missing.pem"),
        ("generate - --server SERVER", "standard input is not UTF-8 text, at byte 1"),
        ("generate \udcff --server SERVER", "not valid Unicode"),
        ("chat --server SERVER", "standard input is not utf-8 text"),
        ("chat", "no model is named"),
        ("bench --server SERVER --input-len 9-1", "input_len must be a rising range"),
        ("bench --server SERVER --output-len many", "--output-len must be a number or a range"),
        ("bench --server SERVER --request-rate nan", "request_rate must be a number"),
        ("bench --server SERVER --token-range 300-400", "outside the vocabulary"),
        ("bench --server SERVER --model other", "'other' is not served here"),
        ("bench --server http://127.0.0.1:port", "is not a URL"),
    ],
    ids=ascii,
)
def test_bad_input_gets_one_message_that_names_the_cause(jaxserve, request, command, cause):
    if "SERVER" in command:
        command = command.replace("SERVER", request.getfixturevalue("address"))
    status, out, err = jaxserve(*command.split(), stdin=b"a\xff\n")
    assert (status, out) == (1, "")
    assert err.count("error: ") == 1
    assert cause in err.splitlines()[-1]


def test_an_unknown_flag_is_refused_with_the_nearest(jaxserve):
    status, _, err = jaxserve("serve", "m", "--max-model-length", 5)
    assert (status, "--max-model-len" in err.replace("--max-model-length", "")) == (2, True)


@pytest.mark.parametrize("command", ["serve", "generate", "chat", "bench"])
def test_each_command_has_help(jaxserve, command):
    status, out, _ = jaxserve(command, "--help")
    assert (status, "--api-key" in out) == (0, True)


def test_the_reference_is_up_to_date(pytestconfig):
    assert (pytestconfig.rootpath / "docs/reference.md").read_text() == render(), f"run `{REGENERATE}`"
