"""A turn's prompt: the system message, as much history as its budget takes, and the turn so far.

History that overflows is cut to half the budget, and then grows again. Where the cuts fall follows from the turns'
sizes alone, so every server finds the same ones, and between two cuts each prompt begins with the one before it.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxserve.api import calls
from jaxserve.api.http.errors import Refusal
from jaxserve.api.http.responses import items
from jaxserve.api.http.responses.items import Json
from jaxserve.api.http.responses.settings import Settings
from jaxserve.assistant.context import Context, Recent, digest
from jaxserve.assistant.layer import Prepared, with_system
from jaxserve.assistant.turns import recall
from jaxserve.assistant.turns.rendering import Renderer, is_question, said
from jaxserve.protocol import Backend, InvalidRequest, ModelInfo

# Without a limit of its own, an answer is left this part of the context, or so many tokens.
ANSWER_SHARE, ANSWER_TOKENS = 4, 1024
RECALL_SHARE = 6  # a summary, or recalled turns, get this part of the budget

Turn = list[Json]


@dataclass(frozen=True)
class Built:
    chat: Prepared
    sources: list[Json]  # that the turn's prompt numbers
    left_out: int  # turns
    fits: bool


def turns_of(listed: Sequence[Json]) -> tuple[Turn, list[Turn]]:
    """The system messages that open it, which always stay, and the rest from each user's message on."""
    opening, turns, joined_until = _opening(listed), list[Turn](), -1
    answers = {each["call_id"]: place for place, each in enumerate(listed) if each["type"] == "function_call_output"}
    for place, item in enumerate(listed[len(opening) :], len(opening)):
        if not turns or (is_question(item) and place > joined_until):
            turns.append([])
        turns[-1].append(item)
        if item["type"] == "function_call":  # no cut may part it from its output
            joined_until = max(joined_until, answers.get(item["call_id"], -1))
    return opening, turns or [[]]


def _opening(listed: Sequence[Json]) -> Turn:
    return list(itertools.takewhile(lambda each: each.get("role") in ("system", "developer"), listed))


def cuts(sizes: Sequence[int], budget: int) -> list[int]:
    """The first turn that is kept, after each cut so far. The last turn always is."""
    found, total = [0], 0
    for newest, size in enumerate(sizes):
        start, total = found[-1], total + size
        if total > budget:
            while start < newest and total > budget // 2:
                start, total = start + 1, total - sizes[start]
        found += [start] * (start > found[-1])
    return found


@dataclass(frozen=True)
class Prompter:
    """Of one request."""

    context: Context
    backend: Backend  # as the caller has it
    info: ModelInfo
    asked: Settings
    renderer: Renderer
    sizes: Recent[int]  # of turns, which all requests share
    conversation: str
    keeper: str  # the conversation or the stored response with which a summary is erased
    may_cut: bool

    @property
    def budget(self) -> int:
        """Of the prompt."""
        tier = self.context.meter.policies.tier(calls.current().caller)
        whole = min(self.info.max_model_len, tier.max_context or self.info.max_model_len)
        answer = min(self.asked.sampling.max_tokens or min(whole // ANSWER_SHARE, ANSWER_TOKENS), whole // 2)
        return min(whole - answer, self.context.profile.max_prompt_tokens or whole)

    async def build(self, listed: Sequence[Json]) -> Built:
        opening, (*earlier, current) = turns_of(listed)
        head, _ = await self.renderer.turn(opening, current=True)
        budget, way = self.budget, self.context.profile.history
        own, sources = await self.renderer.turn(current, current=True)
        starts, spare = [0], 0 if way == "trim" else budget // RECALL_SHARE
        if earlier and self.may_cut:
            fixed = await self._count(await self._chat([*head, _message("user", "")]))
            sizes = [*[await self._size(turn) for turn in earlier], await self._size(current, own)]
            starts = cuts(sizes, budget - fixed - spare)
        while True:
            start, before, turn = starts[-1], head, own
            if start and way == "summarize":
                summary = await recall.summary(self, earlier, starts, spare)
                before = [*head, _message("system", f"A summary of the conversation's earlier part:\n{summary}")]
            elif start and way == "relevant" and is_question(own[0]):
                recalled = await recall.relevant(self, earlier[:start], said(current[0]), spare)
                lead = [{"type": "input_text", "text": recalled}] if recalled else []
                turn = [own[0] | {"content": [*lead, *own[0]["content"]]}, *own[1:]]
            kept = [item for each in earlier[start:] for item in (await self.renderer.turn(each))[0]]
            chat = await self._chat([*before, *kept, *turn])
            fits = await self._count(chat) <= budget
            if fits or start == len(earlier) or not self.may_cut:
                return Built(chat, sources, start, fits)
            starts.append((start + len(earlier) + 1) // 2)  # the sizes were only estimates

    async def tokens(self, text: str) -> int:
        return len(await self._raw.tokenize(text, add_special_tokens=False))

    async def transcript(self, turns: Sequence[Turn]) -> str:
        spoken = [[each for each in turn if each["type"] == "message"] for turn in turns]
        plain = [item for turn in spoken for item in (await self.renderer.turn([_words(each) for each in turn]))[0]]
        return "\n".join(f"{item['role'].capitalize()}: {said(item)}" for item in plain)

    @property
    def _raw(self) -> Backend:
        return self.context.model(self.info.model, "generate")[0]

    async def _chat(self, plain: list[Json]) -> Prepared:
        instructions = self.asked.instructions
        if len(_opening(plain)) > 1 and not instructions:  # so that they become one message
            instructions, plain = said(plain[0]), plain[1:]
        messages = with_system(self.context.profile.system_prompt, items.messages(instructions, plain))
        chat = Prepared(
            messages, self.asked.tools or None, chat_template_kwargs=self.asked.template_variables, literal=True
        )
        return await self.context.gate.fetch_images(chat)  # type: ignore[return-value]

    async def _count(self, chat: Prepared) -> int:
        return len(await self._raw.tokenize(chat))

    async def _size(self, turn: Turn, plain: Turn | None = None) -> int:
        """What it adds to a prompt. An earlier one that cannot be rendered counts as too large to keep."""
        key = digest(self.info.model, self.info.fingerprint, bool(self.asked.tools), turn)
        if (size := self.sizes.get(key)) is None:
            before = [_message("user", "Hi"), _message("assistant", "Hi")]
            bare = replace(self, asked=replace(self.asked, instructions=None))
            try:
                whole = await self._count(await bare._chat([*before, *(plain or (await self.renderer.turn(turn))[0])]))
            except InvalidRequest as error:
                if plain or isinstance(error, Refusal):
                    raise
                return self.info.max_model_len
            size = self.sizes.put(key, max(whole - await self._count(await bare._chat(before)), 1))
        return size


def _message(role: str, text: str) -> Json:
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}


def _words(item: Json) -> Json:
    return _message(item["role"], said(item))
