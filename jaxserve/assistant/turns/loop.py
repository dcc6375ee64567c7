"""Generates, runs the server's tools that the model called, and generates again, a bounded number of times."""

import contextlib
import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, replace

from jaxserve.api.http.responses.items import Json, as_input
from jaxserve.api.http.responses.job import Work
from jaxserve.assistant.safety.guard import flags
from jaxserve.assistant.tools.offer import Tool
from jaxserve.assistant.turns.output import TurnOutput
from jaxserve.assistant.turns.prompt import Built, Prompter
from jaxserve.protocol import Backend, Event, GenerationFailed, JaxserveError, Message, MessageDelta, Request, Turn
from jaxserve.protocol.backend import Wrapper

Keep = Callable[[list[Json]], Awaitable[None]]  # is given the output, before any reader learns that it is complete


class Intercepting(Wrapper):
    """Takes the calls of the server's own tools out of a generation's events."""

    def __init__(self, backend: Backend, tools: dict[str, Tool]) -> None:
        super().__init__(backend)
        self._tools, self.taken, self.callers_too = tools, Message(), False

    async def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        self.taken, ours = Message(), set[int]()
        async with contextlib.aclosing(self.inner.generate(request)) as events:
            async for event in events:
                if event.message and (calls := event.message.tool_calls):
                    ours |= {call.index for call in calls if call.name in self._tools}
                    self.taken.add(MessageDelta(tool_calls=tuple(call for call in calls if call.index in ours)))
                    others = tuple(call for call in calls if call.index not in ours)
                    self.callers_too |= bool(others)
                    event = replace(event, message=replace(event.message, tool_calls=others))
                yield event


@dataclass(frozen=True)
class Plan:
    prompter: Prompter
    listed: list[Json]  # all items before the output
    tools: dict[str, Tool]
    max_calls: int
    keep: Keep


class ToolLoop(Work):
    backend: Intercepting
    output: TurnOutput

    def __init__(self, plan: Plan, built: Built, request: Request, output: TurnOutput) -> None:
        super().__init__(Intercepting(plan.prompter.backend, plan.tools), request, output)
        self._plan, self._calls_left = plan, plan.max_calls
        self._use(built, request)

    async def steps(self) -> AsyncGenerator[None, None]:
        output, asked = self.output, self._plan.prompter.asked
        for number in range(1, self._plan.max_calls + 2):
            async with contextlib.aclosing(super().steps()) as steps:
                async for _ in steps:
                    output.goes_on = False
                    yield
            last, calls = output.latest, self.backend.taken.tool_calls[: self._calls_left]
            if not last or last.finish_reason != "stop" or last.stop_reason is not None or not calls:
                return
            output.goes_on, self._calls_left = True, self._calls_left - len(calls)
            for call in calls:
                tool = self._plan.tools[call.name]
                item = output.open_call({"type": tool.kind, "call_id": call.id} | _begun(tool, call.arguments))
                yield
                output.close_call(await tool.run(item))
                yield
            most = asked.sampling.max_tokens and asked.sampling.max_tokens - output.output_tokens
            if self.backend.callers_too or (most is not None and most < 1):  # the caller has to answer, or it is spent
                output.goes_on = False
                output.latest = last if self.backend.callers_too else replace(last, finish_reason="length")
                return
            built = await self._plan.prompter.build([*self._plan.listed, *map(as_input, output.done)])
            sampling = replace(asked.sampling, max_tokens=most, min_tokens=0, seed=last.seed)
            key = asked.request_options["idempotency_key"]
            options = asked.request_options | {"idempotency_key": key and f"{key}\0{number}"}
            again = replace(
                asked, sampling=sampling, turn=replace(asked.turn, tool_choice="auto"), request_options=options
            )
            self._use(built, await again.request(self.backend, self._plan.prompter.info, built.chat))

    async def end(self, error: JaxserveError | None) -> None:
        """A turn that was stopped is kept as far as it came. One that failed is not, since it will be sent again."""
        output = self.output
        if not error and (output.latest or output.response["background"]):
            try:
                await self._plan.keep(output.settle(None))
            except JaxserveError as failure:
                error = failure
        output.response = output.response | ({"safety_flags": flags()} if flags() else {})
        await super().end(error)

    def _use(self, built: Built, request: Request) -> None:
        if not self._calls_left and request.turn and self._plan.tools:  # the prompt keeps them, and so its cache
            theirs = [each for each in request.turn.tools if each["function"]["name"] not in self._plan.tools]
            choice = request.turn.tool_choice if self._calls_left == self._plan.max_calls and theirs else "auto"
            named = not isinstance(choice, str) and choice["function"]["name"] in self._plan.tools
            parallel = request.turn.parallel_tool_calls
            turn = (
                Turn(theirs, "auto" if named else choice, parallel)
                if theirs
                else replace(request.turn, tool_choice="none")
            )
            request = request.amended(turn=turn)
        self.request, self.output.sources = request, built.sources
        self.output.next_generation(len(request.prompt_token_ids))
        if built.left_out:
            self.output.response = self.output.response | {"turns_left_out": built.left_out}


def _begun(tool: Tool, arguments: str) -> Json:
    """The engine holds them to the schema, but a redaction can break them."""
    try:
        return tool.begin(json.loads(json.dumps(json.loads(arguments), ensure_ascii=False).encode(errors="replace")))
    except (ValueError, KeyError, TypeError, RecursionError):
        raise GenerationFailed(
            f"the model called {tool.function['name']} with arguments that are not its JSON"
        ) from None


class Recalled(Work):
    """An answer from the semantic cache."""

    output: TurnOutput

    def __init__(self, loop: ToolLoop, kept: Json) -> None:
        self._loop, self._kept, self.output = loop, kept, loop.output

    async def steps(self) -> AsyncGenerator[None, None]:
        text, made = self._kept["text"], {name: self._kept[name] for name in ("seed", "fingerprint")}
        self.output.add(Event(index=0, offset=0, token_ids=(), text=text, finish_reason="stop", **made), [])
        yield

    async def end(self, error: JaxserveError | None) -> None:
        await self._loop.end(error)
