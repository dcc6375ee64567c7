"""What is read from training data, and what is refused. Nothing here compiles."""

import gzip
import json
import random
import re

import numpy as np
import pytest

from jaxserve import train
from jaxserve.protocol import ConfigError
from jaxserve.tune.batches import NO_TARGET, Example, dealt, pack
from jaxserve.tune.run import open_method
from jaxserve.tune.settings import TuneSettings
from tests.tune.rows import CHATS, PAIRS, PROMPTS, chat, write

GOOD = {"sft": CHATS[0], "dpo": PAIRS[0], "reward": PAIRS[0], "grpo": PROMPTS[0], "pretrain": {"text": "one two"}}


@pytest.fixture
def read(checkpoint):
    def opened(data, **settings):
        settings = {"max_length": 128, "held_out_share": 0, "packing": False} | settings
        method = open_method(checkpoint("llama3"), TuneSettings(**settings))
        method.read(data)
        return method

    return opened


def learnt(method):
    """Of each example, the text of its targets."""
    decode = method.start.tokenizer.decode
    return [decode(e.targets[e.targets != NO_TARGET].tolist(), skip_special_tokens=False) for [e] in method.training]


def test_only_the_assistants_turns_and_their_ends_are_learnt(read):
    messages = [{"role": "system", "content": "Be brief."}, *chat("one", "two", "three", "four", "five", "six", "bye")]
    messages[4]["weight"] = 0
    rows = [{"messages": messages}, {"prompt": chat("one"), "completion": "two"}, {"prompt": "a", "completion": " b"}]
    assert learnt(read(rows)) == ["two<|im_end|>six<|im_end|>", "two<|im_end|>", " b<|im_end|>"]


def test_a_completion_follows_its_prompt_or_repeats_it_and_the_prompt_is_not_learnt(read):
    whole = [{"role": "system", "content": "Be brief."}, *chat("one", "two", "three", "four")]
    method = read([{"prompt": whole[:3], "completion": rest} for rest in (whole[3:], whole)])
    assert learnt(method) == ["four<|im_end|>"] * 2
    assert {method.start.tokenizer.decode(e.tokens.tolist()).count("Be brief.") for [e] in method.training} == {1}


def test_a_template_that_rewrites_earlier_turns_gives_an_example_for_each_reply(read):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{{ m.content if loop.last else m.content.split('|')[-1] }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    method = read([{"messages": chat("one", "hm|two", "three", "so|four")}], chat_template=template)
    assert learnt(method) == ["hm|two<|im_end|>", "so|four<|im_end|>"]


def test_every_token_of_a_long_text_but_its_first_is_a_target_once(read):
    method = read([{"token_ids": list(range(3, 303))}], method="pretrain")
    assert np.concatenate([each.targets for [each] in method.training]).tolist() == list(range(4, 303))


@pytest.mark.parametrize(
    ("method", "line", "message"),
    [
        ("sft", '{"messages": [', "JSON"),
        ("sft", "[1]", "object"),
        ("sft", {"text": "one"}, "text is for method pretrain"),
        ("sft", {"messages": chat("one")}, "nothing to learn"),
        ("sft", {"messages": [*chat("one"), {"role": "asistant", "content": "two"}]}, r"messages\[1\].role"),
        ("sft", {"messages": chat("one", "two " * 200)}, "raise max_length, or set skip_long"),
        ("sft", {"messages": [*chat("one"), {"role": "assistant", "text": "two"}]}, "neither content nor tool_calls"),
        ("sft", {"prompt": "one", "completion": 4}, "text or a list of messages"),
        ("pretrain", {"token_ids": [1, 389]}, "389"),
        ("dpo", {"prompt": "one", "chosen": "two"}, "expected chosen and rejected"),
        ("reward", {"chosen": chat("one", "two"), "rejected": chat("three", "four")}, "last message alone"),
        ("grpo", {"messages": chat("one", "two")}, "ends with the assistant's"),
    ],
)
def test_a_malformed_example_is_reported_with_its_line_before_anything_is_written(
    checkpoint, tmp_path, method, line, message
):
    good, bad = json.dumps(GOOD[method]), line if isinstance(line, str) else json.dumps(line)
    (path := tmp_path / "data.jsonl").write_text(f"{good}\n\n{bad}\n{good}\n{bad}\n")
    settings = {"reward": len, "max_tokens": 4} if method == "grpo" else {}
    with pytest.raises(ConfigError, match=f"data.jsonl, line 3: .*{message}") as error:
        train(checkpoint("llama3"), path, tmp_path / "out", method=method, max_length=64, **settings)
    assert re.findall(r"jsonl, line (\d+):", str(error.value)) == ["3", "5"]
    assert not (tmp_path / "out").exists()


def test_files_as_people_save_them_give_the_same_examples(read, tmp_path):
    rows = [{"messages": chat("é", f"日本\u2028{n}"), "tools": None} for n in range(3)]
    text = "".join(json.dumps(row, ensure_ascii=False) + "\r\n" for row in rows)
    files = {"bom.jsonl": text.encode("utf-8-sig"), "wide.jsonl": text.encode("utf-16")}
    files |= {"packed.jsonl.gz": gzip.compress(text.encode()), "array.json": json.dumps(rows, indent=1).encode()}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
        assert learnt(read(tmp_path / name)) == [f"日本\u2028{n}<|im_end|>" for n in range(3)], name


def test_held_out_examples_are_not_trained_on_and_long_ones_can_be_skipped(read, tmp_path):
    path = write(tmp_path / "data.jsonl", [*CHATS, {"messages": chat("one", "two " * 200)}])
    method = read(path, held_out_share=0.25, skip_long=True)
    training, held = ({each.tokens.tobytes() for [each] in rows} for rows in (method.training, method.held))
    assert (len(training), len(held), len(training | held)) == (24, 8, 32)


def test_packing_keeps_every_example_whole_and_wastes_little():
    draw = random.Random(0)
    examples = [Example(*[np.zeros(draw.randint(1, 100))] * 2) for _ in range(500)]
    rows = pack(examples, 128)
    assert sorted(id(each) for row in rows for each in row) == sorted(map(id, examples))
    sizes = [sum(len(each.tokens) for each in row) for row in rows]
    assert max(sizes) <= 128 < 1.03 * np.mean(sizes)


def test_each_epoch_deals_every_row_once_in_a_new_order():
    order = [index for step in range(7) for index in dealt(14, step, 4, seed=0)]
    assert sorted(order[:14]) == sorted(order[14:]) == list(range(14))
    assert order[:14] != order[14:]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_rnk": 4}, "did you mean lora_rank"),
        ({"optimizer": 3}, "a function of the schedule"),
        ({"held_out": 3}, "a path, or a list of examples"),
        ({"merge": True}, "give lora_rank too"),
        ({"lora_rank": 2, "lora_modules": "qproj"}, "this model has down_proj"),
        ({"beta": 0.1}, "beta is for method dpo or grpo"),
        ({"method": "grpo"}, "needs a reward"),
        ({"method": "grpo", "reward": "no/such.py:f"}, "cannot load the reward"),
        ({"mesh": "pipeline=2"}, "no pipeline stages"),
        ({"mesh": "data=2", "batch_size": 3}, "multiple of the mesh's 2"),
        ({"max_length": 4096}, "more than the 512 positions"),
    ],
)
def test_settings_that_cannot_work_are_refused(checkpoint, tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        train(checkpoint("llama3"), CHATS, tmp_path / "out", **settings)


def test_a_folder_that_is_not_a_run_is_left_alone(checkpoint, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ConfigError, match="not a training run"):
        train(checkpoint("llama3"), CHATS, tmp_path)
    with pytest.raises(ConfigError, match="would be read as data"):
        train(checkpoint("llama3"), tmp_path, tmp_path / "run")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
