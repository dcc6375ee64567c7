"""Builds a response from a turn's deltas, and the numbered events that describe each change to it."""

import time
from collections import deque
from dataclasses import dataclass, field

from jaxserve.api.http.answer import marks
from jaxserve.api.http.errors import error_body
from jaxserve.api.http.responses import items
from jaxserve.api.http.responses.items import Json
from jaxserve.api.http.responses.spelling import Spelling
from jaxserve.protocol import Event, InvalidRequest, JaxserveError, MessageDelta, ModelInfo, Overloaded

# By item: what its `.delta` and `.done` events are called.
_STREAMS = {"reasoning": "reasoning_text", "message": "output_text", "function_call": "function_call_arguments"}


@dataclass
class _Draft:
    """The item that is being written."""

    head: Json  # the fields that never change
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)
    annotations: list[Json] = field(default_factory=list)

    @property
    def kind(self) -> str:
        return self.head["type"]

    def part(self, text: str) -> Json:
        if self.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {
            "type": "output_text",
            "text": text,
            "annotations": list(self.annotations),
            "logprobs": list(self.logprobs),
        }


class Output:
    """Nothing in an event is changed once it is in `events`, from which the owner takes them."""

    def __init__(self, info: ModelInfo, echo: Json, prompt_tokens: int) -> None:
        self.id = items.new_response_id()
        self.events: deque[Json] = deque()
        self.latest: Event | None = None
        self.reasoning: list[str] = []
        self.response: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "status": "queued",
            "error": None,
            "incomplete_details": None,
            "model": info.model,
            "output": [],
            "usage": None,
            **echo,
            "seed": None,
            "system_fingerprint": info.fingerprint,
        }
        self._prompt_tokens, self._output_tokens, self._count = prompt_tokens, 0, 0
        self._done: list[Json] = []
        self._draft: _Draft | None = None
        self._spelling = Spelling()

    def queue(self) -> None:
        """For a response that is announced before it runs."""
        self._emit("response.created", response=self.response)
        self._emit("response.queued", response=self.response)

    def add(self, event: Event, logprobs: list[Json]) -> None:
        if event.origin and not (self.latest and self.latest.origin is event.origin):
            self.response = self.response | marks(event.origin) | {"system_fingerprint": event.fingerprint}
            self._prompt_tokens = len(event.origin.prompt_token_ids) or self._prompt_tokens
        if self.latest is None:
            self._begin(event)
        self.latest = event
        self._output_tokens += len(event.token_ids)
        self._spelling.add(logprobs)
        delta = event.message or MessageDelta(content=event.text)
        if delta.reasoning:
            self.reasoning.append(delta.reasoning)
            self._write("reasoning", delta.reasoning)
        if delta.content:
            self._write("message", delta.content)
        for call in delta.tool_calls:
            if call.name:
                self._open("function_call", call_id=call.id, name=call.name)
            if call.arguments:
                self._write("function_call", call.arguments)

    def settle(self, error: JaxserveError | None) -> list[Json]:
        """Closes the last item, and gives them all."""
        completed = not error and self._finish_reason == "stop"
        kinds = [each["type"] for each in self._done]
        if completed and not self._draft and "function_call" not in kinds and not (kinds and kinds[-1] in _STREAMS):
            self._open("message")
        calling = self._draft is not None and self._draft.kind == "function_call"
        cut = calling and self.latest is not None and self.latest.stop_reason is not None  # by a stop string
        self._close("completed" if completed and not cut else "incomplete")
        return self._done

    def end(self, error: JaxserveError | None, reasoning_tokens: int) -> None:
        """With no error, an output that has not finished was cancelled."""
        reason, done = self._finish_reason, self.settle(error)
        status = "failed" if error else {"stop": "completed", None: "cancelled"}.get(reason, "incomplete")
        self.response = self.response | {"status": status, "output": done, "usage": self._usage(reasoning_tokens)}
        if error:
            told = error_body(error)["error"]
            self._emit("error", code=told["code"], message=told["message"], param=told["param"])
            self.response["error"] = {"code": _code(error), "message": told["message"]}
        elif status == "incomplete":
            self.response["incomplete_details"] = {"reason": "max_output_tokens" if reason == "length" else reason}
        elif status == "completed":
            self.response["completed_at"] = int(time.time())
        name = "incomplete" if status == "cancelled" else status  # the API has no event of its own for that
        self._emit(f"response.{name}", response=self.response)

    @property
    def _finish_reason(self) -> str | None:
        return self.latest.finish_reason if self.latest else None

    def _begin(self, event: Event) -> None:
        self.response = self.response | {"status": "in_progress", "seed": event.seed}
        self.response["system_fingerprint"] = event.fingerprint
        if not self._count:
            self._emit("response.created", response=self.response)
        self._emit("response.in_progress", response=self.response)

    def _write(self, kind: str, text: str) -> None:
        draft = self._draft if self._draft and self._draft.kind == kind else self._open(kind)
        scored = self.latest is not None and self.latest.logprobs is not None
        entries = self._spelling.take(text, after_markup=not draft.pieces) if scored else []
        draft.pieces.append(text)
        draft.logprobs += entries
        self._emit(f"response.{_STREAMS[kind]}.delta", **self._place(draft), delta=text, **_scores(kind, entries))

    def _open(self, kind: str, **call: str) -> _Draft:
        self._close("completed")
        index = len(self._done)
        own: Json = call or ({"role": "assistant"} if kind == "message" else {"summary": []})
        draft = self._draft = _Draft({"id": items.output_id(kind, self.id, index), "type": kind, **own})
        empty: Json = {"arguments": ""} if call else {"content": []}
        self._emit(
            "response.output_item.added", output_index=index, item=draft.head | empty | {"status": "in_progress"}
        )
        if not call:
            self._emit("response.content_part.added", **self._place(draft), part=draft.part(""))
        return draft

    def _close(self, status: str) -> None:
        if (draft := self._draft) is None:
            return
        text, place, name = "".join(draft.pieces), self._place(draft), f"response.{_STREAMS[draft.kind]}.done"
        if draft.kind == "function_call":
            whole: Json = {"arguments": text}
            self._emit(name, **place, **whole)
        else:
            whole = {"content": [part := draft.part(text)]}
            self._emit(name, **place, text=text, **_scores(draft.kind, draft.logprobs))
            self._emit("response.content_part.done", **place, part=part)
        item = draft.head | whole | {"status": status}
        self._emit("response.output_item.done", output_index=len(self._done), item=item)
        self._done.append(item)
        self._draft = None

    def _place(self, draft: _Draft) -> Json:
        place = {"item_id": draft.head["id"], "output_index": len(self._done)}
        return place if draft.kind == "function_call" else place | {"content_index": 0}

    def _emit(self, kind: str, **fields: object) -> None:
        self.events.append({"type": kind, "sequence_number": self._count, **fields})
        self._count += 1

    def _usage(self, reasoning_tokens: int) -> Json:
        cached = self.latest.num_cached_tokens if self.latest else 0
        return {
            "input_tokens": self._prompt_tokens,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": self._output_tokens,
            "output_tokens_details": {"reasoning_tokens": min(reasoning_tokens, self._output_tokens)},
            "total_tokens": self._prompt_tokens + self._output_tokens,
        }


def _scores(kind: str, entries: list[Json]) -> Json:
    """Only a message's events have log-probabilities. They are an item's, although OpenAI's leave out `bytes`."""
    return {"logprobs": entries} if kind == "message" else {}


def _code(error: JaxserveError) -> str:
    """A response's `error.code` is one of a short list."""
    if isinstance(error, Overloaded):
        return "rate_limit_exceeded"
    return "invalid_prompt" if isinstance(error, InvalidRequest) else "server_error"
