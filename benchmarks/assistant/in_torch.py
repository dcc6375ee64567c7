"""The peer: transformers, in float32. Each line names a case, and is answered with its seconds and its ids."""

import json
import sys
import time
from typing import Any

import numpy as np
import torch
import transformers

from tests.media import cases


def see(model: Any, processor: Any, size: list[int], low: bool, seed: int, tokens: int) -> list[int]:
    text = processor.apply_chat_template(cases.chat([size]), add_generation_prompt=True)
    options = {"do_image_splitting": not low, "add_special_tokens": False, "return_tensors": "pt"}
    inputs = processor(text=text, images=[cases.picture(size, seed)], **options)
    return model.generate(**inputs, do_sample=False, eos_token_id=None, max_new_tokens=tokens)[0, -tokens:].tolist()


def hear(model: Any, processor: Any, path: str, timed: bool) -> list[int]:
    samples = np.load(path) / 32768
    long = {"truncation": False, "padding": "longest"} if len(samples) > 480_000 else {}
    inputs = processor(samples, sampling_rate=16_000, return_tensors="pt", return_attention_mask=True, **long)
    options = {"return_timestamps": timed, "language": "en", "task": "transcribe", "return_segments": True}
    segments = [each["tokens"].tolist() for each in model.generate(**inputs, **options)["segments"][0]]
    # Where a window ends early, transformers also keeps the timestamp that opens the unfinished segment.
    return [token for each in segments for token in (each[:-1] if each[-1] == each[-2] else each)]


if __name__ == "__main__":
    name, threads = sys.argv[1:]
    torch.set_num_threads(int(threads))
    kind = transformers.AutoModelForImageTextToText if name == cases.SMOLVLM else transformers.AutoModelForSpeechSeq2Seq
    loaded = kind.from_pretrained(name, dtype=torch.float32), transformers.AutoProcessor.from_pretrained(name)
    print(json.dumps({"transformers": transformers.__version__, "torch": torch.__version__}), flush=True)
    for line in sys.stdin:
        work: Any = see if name == cases.SMOLVLM else hear
        with torch.inference_mode():
            start, ids = time.perf_counter(), work(*loaded, *json.loads(line))
        print(json.dumps([time.perf_counter() - start, ids]), flush=True)
