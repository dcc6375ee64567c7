"""/v1/responses with the assistant: the stages of one turn, in order."""

import contextlib
from dataclasses import dataclass, replace

from jaxserve.api import calls
from jaxserve.api.http.errors import Refusal
from jaxserve.api.http.exchange import Call
from jaxserve.api.http.fields import Fields
from jaxserve.api.http.responses import routes
from jaxserve.api.http.responses.items import Json, as_input
from jaxserve.api.http.responses.job import Job, Work
from jaxserve.api.http.responses.settings import Settings
from jaxserve.api.http.responses.store import Store
from jaxserve.assistant.attachments import Attachments
from jaxserve.assistant.context import Recent
from jaxserve.assistant.conversations import Conversations
from jaxserve.assistant.retrieval.cache import Asked, SemanticCache
from jaxserve.assistant.safety.guard import Guard, Safety
from jaxserve.assistant.tools.calls import without_passages
from jaxserve.assistant.tools.offer import Offer, Toolbox
from jaxserve.assistant.turns.asking import Asking
from jaxserve.assistant.turns.kept import KeptStore, source_of
from jaxserve.assistant.turns.loop import Plan, Recalled, ToolLoop
from jaxserve.assistant.turns.output import TurnOutput
from jaxserve.assistant.turns.prompt import Built, Prompter
from jaxserve.assistant.turns.rendering import READERS, Renderer, is_question, said, screen_new
from jaxserve.protocol import Unavailable, checks, limits

CHARS_PER_TOKEN = 16  # no prompt that fits has more
TURN_SIZES = 100_000  # that are remembered


@dataclass(frozen=True)
class Stages:
    safety: Safety
    conversations: Conversations
    attachments: Attachments
    toolbox: Toolbox
    cache: SemanticCache | None


class AssistedResponses(routes.Responses):
    def __init__(self, stages: Stages, store: Store) -> None:
        self._stages, self._context = stages, stages.safety.context
        super().__init__(self._context.gate, KeptStore(self._context, store))
        self._sizes: Recent[int] = Recent(TURN_SIZES)

    async def prepare(self, call: Call) -> tuple[Settings, Job]:
        stages, context, asking = self._stages, self._context, Asking.read(call.with_headers("idempotency-key"))
        calls.name_user(asking.user)
        backend, info = await self._gate.find(Fields(asking.body).name("model"), "generate")
        guard, most = stages.safety.guard(), CHARS_PER_TOKEN * info.max_model_len
        offer = await stages.toolbox.offer(asking.server_tools, guard)
        (fields := Fields(asking.ordinary(offer))).ignore("model")
        asked, given = await routes.read(call, fields, READERS)
        earlier, source = await self._history(asking, asked, given)
        asked = await _screened(guard, asking, asked, given, most * (8 if asking.may_cut else 1))

        renderer = Renderer(stages.attachments, stages.toolbox.stores, guard, info.sees_images, most)
        lineage = {"source_conversation": source} if source and not asking.conversation else {}
        output = TurnOutput(info, asking.echo(asked.echo) | lineage, asking.with_passages)
        keeper = source or (output.id if asked.store else "")
        prompter = Prompter(context, backend, info, asked, renderer, self._sizes, source, keeper, asking.may_cut)
        listed, question = earlier + given, said(given[-1]).strip() if given and is_question(given[-1]) else ""
        question = await guard.lenient(question, "input")
        similar = await self._similar(asking, prompter, offer, listed, question) if asking.semantic_cache else None
        hit = await stages.cache.find(similar) if similar and stages.cache else None
        if hit:
            output.ahead = hit[1]["calls"]
            output.response |= {"cached_response": True, "semantic_cache": {"similarity": round(hit[0], 4)}}
        elif question and offer.first_search and asking.body.get("tool_choice") != "none":
            item = {"type": "file_search_call", "id": "", "call_id": None, "status": "completed"}
            item |= offer.first_search.begin({"query": question})
            output.ahead = [item | await offer.first_search.run(item)]
        built = await _fitted(prompter, listed, output.ahead)
        for store in offer.stores if asked.background and asking.with_passages else ():
            await context.derive(store, "events", output.id)

        async def keep(done: list[Json]) -> None:
            turn, whole = asking.marked([*given, *map(as_input, done)]), output.latest and output.latest.finish_reason
            name, conversations = asking.conversation, stages.conversations
            if name and (whole or not asking.mark or not await conversations.has(name, turn)):
                await conversations.append(name, turn)
            if similar and not hit and asked.store:
                await self._remember(similar, output, [output.id, *offer.stores, *filter(None, [source])])

        limit = min(n for n in (context.config.tools.max_calls, asked.echo["max_tool_calls"]) if n is not None)
        request = await asked.request(backend, info, built.chat)
        loop = ToolLoop(Plan(prompter, listed, offer.tools, limit, keep), built, request, output)
        work: Work = Recalled(loop, hit[1]) if hit else loop
        return asked, Job(work, self.store if asked.store else None, listed)

    async def _history(self, asking: Asking, asked: Settings, given: list[Json]) -> tuple[list[Json], str]:
        """The earlier items, and the conversation that they are from."""
        if asked.store or asking.conversation:
            await self._context.check_room()
        earlier, _ = await self._earlier(asked.previous_response_id, given)
        if asking.conversation:
            name, again = asking.conversation, bool(asking.mark)
            return await self._stages.conversations.items(name, asking.marked(given), again=again), name
        checks.items("the conversation", earlier + given, limits.MAX_MESSAGES)
        previous = asked.previous_response_id
        return earlier, source_of(await self._response(previous)) if previous else ""

    async def _similar(
        self, asking: Asking, prompter: Prompter, offer: Offer, listed: list[Json], question: str
    ) -> Asked | None:
        """What the cache is asked. It never answers a turn with an attachment, or with a tool that can act."""
        asked, config = prompter.asked, self._context.config
        if not self._stages.cache:
            raise Refusal("semantic_cache is not switched on at this server; leave it out", param="semantic_cache")
        if not asking.user:
            raise Refusal(
                "semantic_cache keeps each end user's answers apart; name one as safety_identifier", param="user"
            )
        if (
            not question
            or asked.tools
            or asked.sampling.logprobs is not None
            or any("text" not in p for p in listed[-1]["content"])
        ):
            return None
        history = [{key: value for key, value in each.items() if key != "id"} for each in listed[:-1]]
        model = prompter.info.model, prompter.info.fingerprint, repr(asked.sampling), asked.template_variables
        setting = (
            asked.instructions,
            asking.server_tools,
            asking.body.get("tool_choice"),
            self._context.profile.model_dump(),
            config.safety.model_dump(),
        )
        return await self._stages.cache.ask(question, offer.stores, asking.user, model, setting, history)

    async def _remember(self, similar: Asked, output: TurnOutput, sources: list[str]) -> None:
        last, text = output.latest, "".join(map(said, output.done))
        if self._stages.cache and last and last.finish_reason == "stop" and text:
            answer = {"text": text, "seed": last.seed, "fingerprint": last.fingerprint}
            searches: list[Json] = [without_passages(each) | {"queries": []} for each in output.ahead]
            with contextlib.suppress(Unavailable):  # the answer is worth more than its copy
                await self._stages.cache.keep(similar, answer | {"calls": searches}, sources)


async def _screened(guard: Guard, asking: Asking, asked: Settings, given: list[Json], most: int) -> Settings:
    """Refuses what the caller has just sent, or gives the settings with their instructions redacted."""
    instructions = {"type": "message", "role": "system", "content": [{"text": asked.instructions or ""}]}
    await screen_new(guard, [instructions, *given], most)
    await guard.check_values([*asking.functions, *asked.template_variables.values()], "input")
    return replace(asked, instructions=asked.instructions and await guard.lenient(asked.instructions, "input"))


async def _fitted(prompter: Prompter, listed: list[Json], ahead: list[Json]) -> Built:
    """The weakest passages go until the prompt fits its budget."""
    while not (built := await prompter.build(listed + ahead)).fits and ahead and ahead[0]["results"]:
        ahead[0]["results"].pop()
    return built
