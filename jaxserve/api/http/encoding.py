"""An encoder's routes: OpenAI's embeddings, and vLLM's rerank, score and classify."""

import asyncio
import base64
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from starlette.routing import Route

from jaxserve.api.gate import Gate
from jaxserve.api.http import options
from jaxserve.api.http.exchange import Call, Json, route
from jaxserve.api.http.fields import Fields
from jaxserve.api.http.payload import INLINE_BYTES
from jaxserve.api.long_prompts import in_turn
from jaxserve.protocol import Encoded, EncodeRequest, ModelInfo, Task, TextPair, checks
from jaxserve.protocol.encoding import MAX_INPUTS
from jaxserve.protocol.sampling import INT32_MAX

INLINE_VALUES = 2**15

T = TypeVar("T")


def routes(gate: Gate) -> list[Route]:
    return [route(path, handler) for path, handler in handlers(gate).items()]


def handlers(gate: Gate) -> dict[str, Callable[[Call], Awaitable[Json]]]:
    paths = {
        _embeddings: ("/v1/embeddings",),
        _rerank: ("/v1/rerank", "/rerank", "/v2/rerank"),
        _score: ("/score", "/v1/score"),
        _classify: ("/classify",),
    }
    return {path: partial(handler, gate) for handler, names in paths.items() for path in names}


async def _embeddings(gate: Gate, call: Call) -> Json:
    fields = call.fields()
    inputs = fields.require("input", options.prompts, MAX_INPUTS)
    packed = fields.one_of("encoding_format", "float", "base64") == "base64"
    dimensions, normalize = (
        fields.take("dimensions", checks.integer, 1, INT32_MAX),
        fields.take("normalize", checks.flag),
    )
    fields.unsupported("embed_dtype", "float32")
    fields.unsupported("endianness", "native", "little")
    encoded, info = await _encode(gate, call, fields, "embed", inputs, dimensions=dimensions, normalize=normalize)

    def rows() -> list[Any]:
        values = encoded.values.astype("<f4", copy=False)
        return [base64.b64encode(row.tobytes()).decode() if packed else row.tolist() for row in values]

    embeddings = await _converted(encoded.values.size > INLINE_VALUES, rows)
    data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(embeddings)]
    return _reply("embd", call, encoded, info) | {"object": "list", "data": data}


async def _rerank(gate: Gate, call: Call) -> Json:
    fields = call.fields()
    query, documents = fields.require("query", _text), fields.require("documents", _texts)
    top = fields.take("top_n", checks.integer, 0, INT32_MAX) or len(documents)
    with_documents = fields.flag("return_documents", True)
    encoded, info = await _encode(gate, call, fields, "score", [TextPair(query, each) for each in documents])
    scores, results = encoded.values[:, 0].tolist(), []
    for index in sorted(range(len(scores)), key=lambda index: -scores[index])[:top]:
        document = {"document": {"text": documents[index]}} if with_documents else {}
        results.append({"index": index, "relevance_score": scores[index], **document})
    return _reply("rerank", call, encoded, info) | {"results": results}


async def _score(gate: Gate, call: Call) -> Json:
    fields = call.fields()
    first = "text_1" if fields.take("queries") is None else "queries"
    queries = fields.require(first, _texts)
    documents = fields.take("documents", _texts) or fields.require("text_2", _texts)
    if len(queries) not in (1, len(documents)):
        raise fields.refusal(first, f"has {len(queries)} texts for {len(documents)}; give one, or one for each")
    pairs = [TextPair(queries[index % len(queries)], document) for index, document in enumerate(documents)]
    encoded, info = await _encode(gate, call, fields, "score", pairs)
    scores = encoded.values[:, 0].tolist()
    data = [{"object": "score", "index": index, "score": score} for index, score in enumerate(scores)]
    return _reply("score", call, encoded, info) | {"object": "list", "data": data}


async def _classify(gate: Gate, call: Call) -> Json:
    fields = call.fields()
    encoded, info = await _encode(gate, call, fields, "classify", fields.require("input", options.prompts, MAX_INPUTS))

    def entry(index: int) -> Json:
        row = encoded.values[index]
        label = info.labels[row.argmax()] if info.labels else None
        return {"index": index, "label": label, "probs": row.tolist(), "num_classes": len(row)}

    data = await _converted(encoded.values.size > INLINE_VALUES, lambda: [entry(i) for i in range(len(encoded.values))])
    return _reply("classify", call, encoded, info) | {"object": "list", "data": data}


async def _encode(
    gate: Gate, call: Call, fields: Fields, task: Task, inputs: Sequence[Any], **settings: Any
) -> tuple[Encoded, ModelInfo]:
    """Reads the fields that the four routes share, and refuses any that are left."""
    backend, info = await gate.find(fields.name("model"), task)
    settings |= options.request_options(fields, call.request_id)
    settings["truncate_prompt_tokens"] = options.truncation(fields)
    settings["use_activation"] = fields.flag("use_activation", True)
    fields.ignore("cache_salt")  # an encoder caches nothing
    fields.unsupported("add_special_tokens", True, instead="send token ids, to which none are added")
    fields.finish()
    check = partial(EncodeRequest, task, inputs, **settings)
    request = await in_turn(call.size, lambda: _converted(call.size > INLINE_BYTES, check))
    return await backend.encode(request), info


async def _converted(large: bool, convert: Callable[[], T]) -> T:
    return await asyncio.to_thread(convert) if large else convert()


def _reply(prefix: str, call: Call, encoded: Encoded, info: ModelInfo) -> Json:
    tokens = sum(encoded.prompt_tokens)
    return {
        "id": f"{prefix}-{call.body.get('request_id') or call.request_id}",
        "created": int(time.time()),
        "model": encoded.model or info.model,
        "system_fingerprint": encoded.fingerprint,
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def _text(name: str, value: Any) -> str:
    """Cohere's and Jina's clients can wrap a text in an object."""
    text = value["text"] if isinstance(value, dict) and value.keys() == {"text"} else value
    if not isinstance(text, str):
        checks.refuse(name, "a string", value)
    return text


def _texts(name: str, value: Any) -> list[str]:
    if isinstance(value, str):
        return [value]
    if not (entries := checks.items(name, value, MAX_INPUTS)):
        checks.refuse(name, "a string or a list of at least one", value)
    return [_text(f"{name}[{index}]", entry) for index, entry in enumerate(entries)]
