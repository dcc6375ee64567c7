"""Saves what transformers makes of `cases.py`: `python -m tests.text.record`."""

import json
import tempfile
from pathlib import Path

import transformers

from tests.text import cases


def record_texts(source):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ids = [tokenizer.encode(text) for text in cases.TEXTS]
    return {
        "eos": tokenizer.eos_token_id,
        "ids": ids,
        "bare_ids": [tokenizer.encode(text, add_special_tokens=False) for text in cases.TEXTS],
        "decoded": [tokenizer.decode(row) for row in ids],
        "decoded_without_specials": [tokenizer.decode(row, skip_special_tokens=True) for row in ids],
    }


def record_chat(source, fields):
    fields = {"add_generation_prompt": True, **fields, **fields.get("chat_template_kwargs", {})}
    fields.pop("chat_template_kwargs", None)
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    return tokenizer.apply_chat_template(fields.pop("messages"), return_dict=False, **fields)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        sources = {name: cases.write_folder(Path(root, name), *spec) for name, spec in cases.FOLDERS.items()}
        texts = {name: record_texts(source) for name, source in sources.items()}
        texts[cases.REAL_MODEL] = record_texts(cases.REAL_MODEL)
        chats = {
            name: record_chat(cases.write_chat_folder(Path(root, f"chat-{name}"), name), fields)
            for name, (_, _, fields) in cases.CHATS.items()
        }
    result = {"transformers": transformers.__version__, "texts": texts, "chats": chats}
    cases.EXPECTED.write_text(json.dumps(result, separators=(",", ":")) + "\n")
