"""/v1/moderations: every configured check, as a category."""

import secrets
from typing import Any

from jaxserve.api.http.exchange import Call, Json
from jaxserve.api.http.fields import Fields
from jaxserve.assistant.safety.checks import passages
from jaxserve.assistant.safety.guard import Safety
from jaxserve.protocol import InvalidRequest, checks

MAX_INPUTS, MAX_CHARS = 256, 200_000  # of one call
# OpenAI's clients expect all of these. One that no check is named after is never flagged, and applies to no input type.
CATEGORIES = (
    *("harassment", "harassment/threatening", "hate", "hate/threatening", "illicit", "illicit/violent", "self-harm"),
    *("self-harm/instructions", "self-harm/intent", "sexual", "sexual/minors", "violence", "violence/graphic"),
)


async def moderate(safety: Safety, call: Call) -> Json:
    fields = call.fields()
    texts = fields.require("input", _texts)
    fields.ignore("model")
    fields.finish()
    if not safety.checks.settings:
        raise InvalidRequest("this server has no safety.checks in its assistant's settings")
    async with safety.context.metered():
        results = [await _result(safety, text) for text in texts]
    return {"id": f"modr-{secrets.token_hex(16)}", "model": "jaxserve-moderation", "results": results}


async def _result(safety: Safety, text: str) -> Json:
    own, units = safety.checks, passages(text)
    scores, flagged = dict.fromkeys(CATEGORIES, 0.0), dict.fromkeys(CATEGORIES, False)
    for name, check in own.settings.items():
        found = await (own.match([name], text) if own.is_rule(name) else own.score(name, text, units))
        scores[name] = max((each.score for each in found), default=0.0)
        flagged[name] = bool(found) and scores[name] >= check.threshold
    applied = {name: ["text"] * (name in own.settings) for name in scores}
    return {
        "flagged": any(flagged.values()),
        "categories": flagged,
        "category_scores": scores,
        "category_applied_input_types": applied,
    }


def _texts(name: str, given: Any) -> list[str]:
    """A list of parts is one input."""
    listed = checks.items(name, [given] if isinstance(given, str) else given, MAX_INPUTS)
    if listed and all(isinstance(each, dict) for each in listed):
        parts = [Fields(each, f"{name}[{index}]") for index, each in enumerate(listed)]
        listed = (
            "\n".join(part.one_of("type", "text") and part.require("text", checks.text, MAX_CHARS) for part in parts),
        )
    texts = [checks.text(f"{name}[{index}]", each, MAX_CHARS) for index, each in enumerate(listed)]
    if not texts or sum(map(len, texts)) > MAX_CHARS:
        raise InvalidRequest(f"{name} must have at least one text, and at most {MAX_CHARS} characters in all")
    return texts
