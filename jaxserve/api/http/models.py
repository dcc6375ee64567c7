"""The routes that describe the served models, and lend their tokenizers."""

import time
from functools import partial

from starlette.routing import Route

from jaxserve.api.gate import Gate
from jaxserve.api.http.chat import read_chat
from jaxserve.api.http.exchange import Call, Json, route
from jaxserve.api.long_prompts import in_turn
from jaxserve.protocol import Chat, InvalidRequest, ModelInfo, checks, limits

MAX_TOKEN_STRINGS = 2**15
_STARTED = int(time.time())


def routes(gate: Gate) -> list[Route]:
    return [
        route("/v1/models", partial(_list, gate), ["GET"]),
        route("/v1/models/{name:path}", partial(_retrieve, gate), ["GET"]),
        route("/tokenize", partial(_tokenize, gate)),
        route("/detokenize", partial(_detokenize, gate)),
        route("/tokenizer_info", partial(_tokenizer_info, gate), ["GET"]),
    ]


async def _list(gate: Gate, call: Call) -> Json:
    return {"object": "list", "data": [_card(info) for info in await gate.models()]}


async def _retrieve(gate: Gate, call: Call) -> Json:
    if not (name := call.request.path_params["name"]):
        return await _list(gate, call)
    return _card((await gate.find(name))[1])


def _card(info: ModelInfo) -> Json:
    openai = {"id": info.model, "object": "model", "created": _STARTED, "owned_by": "jaxserve"}
    sizes = {"max_model_len": info.max_model_len, "vocab_size": info.vocab_size}
    sizes["sees_images"] = info.sees_images
    return openai | sizes | {"parent": info.parent or None, "tasks": info.tasks, "system_fingerprint": info.fingerprint}


async def _tokenize(gate: Gate, call: Call) -> Json:
    fields = call.fields()
    backend, info = await gate.find(fields.name("model"))
    prompt: str | Chat | None = fields.take("prompt", checks.text, limits.MAX_PROMPT_CHARS)
    if (prompt is None) == (fields.take("messages") is None):
        raise InvalidRequest("give either prompt or messages")
    given = await gate.fetch_images(read_chat(fields)) if prompt is None else prompt
    add, with_strings = fields.flag("add_special_tokens", True), fields.flag("return_token_strs")
    fields.finish()
    ids = await in_turn(call.size, lambda: backend.tokenize(given, add_special_tokens=add))
    strings = None
    if with_strings:
        if len(ids) > MAX_TOKEN_STRINGS:
            raise fields.refusal("return_token_strs", f"takes up to {MAX_TOKEN_STRINGS} tokens, got {len(ids)}")
        texts = {token: await backend.detokenize([token]) for token in set(ids)}
        strings = [texts[token] for token in ids]
    return {"count": len(ids), "max_model_len": info.max_model_len, "tokens": ids, "token_strs": strings}


async def _detokenize(gate: Gate, call: Call) -> Json:
    fields = call.fields()
    backend, _ = await gate.find(fields.name("model"))
    ids, skip = fields.require("tokens", checks.token_ids, limits.MAX_REPLY_ENTRIES), fields.flag("skip_special_tokens")
    fields.finish()
    return {"prompt": await in_turn(call.size, lambda: backend.detokenize(ids, skip_special_tokens=skip))}


async def _tokenizer_info(gate: Gate, call: Call) -> Json:
    backend, info = await gate.find(call.request.query_params.get("model", ""))
    tokenizer = await backend.tokenizer_info()
    tokens = dict.fromkeys(("bos_token", "eos_token", "pad_token")) | dict(tokenizer.special_tokens)
    return tokens | {"chat_template": tokenizer.chat_template, "model_max_length": info.max_model_len}
