"""What stands in for the turns that a prompt has no room for: a summary of them, or those that bear on the question."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxserve.assistant.books import own
from jaxserve.assistant.config import DAY
from jaxserve.assistant.context import digest
from jaxserve.assistant.layer import Prepared
from jaxserve.protocol import Request, SamplingParams, Turn

if TYPE_CHECKING:
    from jaxserve.assistant.turns.prompt import Prompter

ASK = "Summarize this conversation briefly. Keep names, numbers, facts and decisions.\n\n{}\n\nWrite only the summary."
CAUGHT_UP = 3  # the most summaries that one request waits for
CANDIDATES, RELATED = 200, 0.2  # turns that are compared with the question, and the least cosine
RECALLED, RECALL_CHARS = 8, 1200  # the most turns, and of each


async def summary(prompter: "Prompter", turns: Sequence[list[dict]], starts: list[int], most: int) -> str:
    """Each cut summarizes the last summary and the turns that go. It is greedy, so any server writes the same."""
    context, days = prompter.context, prompter.context.config.conversations
    ttl = DAY * (days.ttl_days if prompter.conversation else days.response_ttl_days)
    stretches, names = [turns[start:stop] for start, stop in itertools.pairwise(starts)], [""]
    for stretch in stretches:
        names.append(digest(names[-1], prompter.conversation, prompter.info.model, most, stretch))
    text, first = "", max(len(stretches) - CAUGHT_UP, 0)
    for known in range(len(stretches), max(first - 1, 0), -1):
        if kept := await context.books.entries(own("summaries", names[known])):
            text, first = kept[0]["text"], known
            break
    for name, stretch in list(zip(names[1:], stretches, strict=True))[first:]:
        text = await _summarized(prompter, f"Earlier: {text}\n" * bool(text) + await prompter.transcript(stretch), most)
        if prompter.keeper:  # or nothing could ever erase it
            await context.derive(prompter.keeper, "summaries", name)
            await context.books.write(own("summaries", name), {}, [{"id": "text", "text": text}], create=True, ttl=ttl)
    return text


async def _summarized(prompter: "Prompter", text: str, most: int) -> str:
    backend, budget = prompter.backend, prompter.budget
    while True:
        chat = Prepared(
            [{"role": "user", "content": ASK.format(text)}],
            chat_template_kwargs={"enable_thinking": False},
            literal=True,
        )
        if len(ids := await backend.tokenize(chat)) <= budget - most or not text:
            break
        text = text[: len(text) * (budget - most) // len(ids) * 9 // 10]
    options = {
        name: prompter.asked.request_options[name] for name in ("request_id", "priority", "timeout", "cache_salt")
    }
    request = Request(
        ids, SamplingParams(temperature=0, max_tokens=max(most * 3 // 4, 1)), stream=False, turn=Turn(), **options
    )
    async with contextlib.aclosing(backend.generate(request)) as events:
        return "".join([event.message.content if event.message else event.text async for event in events]).strip()


async def relevant(prompter: "Prompter", turns: Sequence[list[dict]], question: str, most: int) -> str:
    """It goes into the newest message, so that it leaves the rest of the prompt as it was."""
    context, settings = prompter.context, prompter.context.config.retrieval
    assert settings
    texts = [(await prompter.transcript([turn]))[:RECALL_CHARS] for turn in turns[-CANDIDATES:]]
    inputs = [settings.query_prefix + question[:RECALL_CHARS], *(settings.passage_prefix + text for text in texts)]
    vectors, chosen = await context.encode(settings.embedder, "embed", inputs), list[int]()
    most -= await prompter.tokens(lead := "From earlier in this conversation:")
    nearness = vectors[1:] @ vectors[0]
    for index in (-nearness).argsort(kind="stable")[:RECALLED].tolist():
        if nearness[index] >= RELATED and (size := await prompter.tokens(texts[index]) + 2) <= most:
            chosen, most = [*chosen, index], most - size
    return "\n".join([lead, *(texts[index] for index in sorted(chosen)), ""]) if chosen else ""
