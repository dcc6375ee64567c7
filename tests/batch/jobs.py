"""A back end whose answer depends on a request's seed and prompt, and small jobs to run on it.

Words in a prompt steer it: NAN fails that request, DIE kills the engine, and SEGV kills its process.
"""

import asyncio
import faulthandler
import hashlib
import json
import os
import signal
import sys
from dataclasses import replace
from pathlib import Path

from jaxserve import run_batch
from jaxserve.protocol import Event, GenerationFailed, MessageDelta, Unavailable
from jaxserve.protocol.frontend import Frontend
from tests.scripted import BOS, INFO, ScriptedBackend


def row_seed(row_id, job_seed=0):
    """As docs/batch.md specifies it."""
    return int(hashlib.sha256(f"{job_seed}:{row_id}".encode()).hexdigest()[:16], 16) // 2**11


def answer(seed, prompt, length=8):
    return hashlib.md5(f"{seed} {prompt}".encode()).hexdigest()[:length]


class Seeded(ScriptedBackend):
    def __init__(self, *, remember=True, **settings):
        super().__init__(**settings)
        self.remember, self.prompts, self.before = remember, [], lambda prompt: None

    async def generate(self, request):
        request.check_fits(INFO.vocab_size, INFO.max_model_len)
        prompt = bytes(token for token in request.prompt_token_ids if token != BOS).decode()
        if self.remember:
            self.requests.append(request)
            self.prompts.append(prompt)
        await asyncio.sleep(self.delay)
        self.before(prompt)
        if "SEGV" in prompt:
            faulthandler.disable()
            os.kill(os.getpid(), signal.SIGSEGV)
        if "DIE" in prompt:
            self.failed = "the engine died: it was told to"
        if self.failed or self.closed:
            raise Unavailable(self.failed or "the engine is closed")
        if "NAN" in prompt:
            raise GenerationFailed("no finite logit")
        seed = request.sampling.seed
        for index in range(request.sampling.n):
            text = answer(seed if seed is None else seed + index, prompt, min(request.sampling.max_tokens or 8, 8))
            yield Event(
                index=index,
                offset=0,
                token_ids=tuple(text.encode()),
                text=text,
                finish_reason="length",
                num_cached_tokens=len(self.prompts) % 3,
                seed=seed or 0,
                fingerprint=self.model_info.fingerprint,
                message=MessageDelta(content=text) if request.turn else None,
            )


def on(fingerprint, **changes):
    return Seeded(info=replace(INFO, fingerprint=fingerprint, **changes))


def load(values):
    """Stands in for an engine. MODEL is the seconds that a request takes."""
    return Seeded(delay=float(values["model"]), remember=False)


def write(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def numbered(count):
    return [{"id": f"r{index}", "prompt": f"{index * 7919 % 1000} is a number", "k": index} for index in range(count)]


def expected(rows):
    return [
        {
            "id": row["id"],
            "text": answer(row_seed(row["id"]), row["prompt"]),
            "finish_reason": "length",
            "prompt_tokens": len(row["prompt"]) + 1,
            "completion_tokens": 8,
            "error": None,
            "k": row["k"],
        }
        for row in rows
    ]


def run(source, output, backend=None, **settings):
    return run_batch(Frontend(backend or Seeded()), source, output, **settings)


if __name__ == "__main__":  # the real command, over this back end
    from jaxserve.cli import main, opening
    from tests.batch import jobs

    sys.modules["jax"] = None  # importing it now fails
    opening.load = jobs.load
    main()
