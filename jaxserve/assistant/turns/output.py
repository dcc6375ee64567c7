"""A response's output over several generations, with the server's tool calls between them."""

from jaxserve.api.http.responses import items
from jaxserve.api.http.responses.items import Json
from jaxserve.api.http.responses.output import Output
from jaxserve.assistant.tools.calls import without_passages
from jaxserve.assistant.turns.citations import cite
from jaxserve.protocol import Event, ModelInfo

WORKING = {"file_search_call": "searching", "web_search_call": "searching", "code_interpreter_call": "interpreting"}


class TurnOutput(Output):
    def __init__(self, info: ModelInfo, echo: Json, with_passages: bool) -> None:
        super().__init__(info, echo, 0)
        self.sources: list[Json] = []  # that the latest prompt numbers
        self.ahead: list[Json] = []  # calls that were run before the response began
        self.goes_on = False  # whatever its latest generation ended with
        self._with_passages, self._call = with_passages, dict[str, object]()
        self._earlier_prompts = self._earlier_cached = 0
        self._timed_tokens, self._timed_seconds = 0, 0.0

    @property
    def done(self) -> list[Json]:
        return self._done

    @property
    def output_tokens(self) -> int:
        return self._output_tokens

    def add(self, event: Event, logprobs: list[Json]) -> None:
        """The rate is the engine's, since a safety policy releases text in bursts."""
        super().add(event, logprobs)
        if event.timing and event.timing.decode > 0:
            self._timed_tokens += max(event.offset + len(event.token_ids) - 1, 0)
            self._timed_seconds += event.timing.decode
            self.response = self.response | {"tokens_per_second": round(self._timed_tokens / self._timed_seconds, 1)}

    def next_generation(self, prompt_tokens: int) -> None:
        self._earlier_prompts, self._prompt_tokens = self._earlier_prompts + self._prompt_tokens, prompt_tokens
        self._earlier_cached += self.latest.num_cached_tokens if self.latest else 0

    def open_call(self, own: Json) -> Json:
        self._close("completed")
        kind, index = own["type"], len(self._done)
        item = self._call = own | {"id": items.output_id(kind, self.id, index), "status": "in_progress"}
        place = {"item_id": item["id"], "output_index": index}
        self._emit("response.output_item.added", output_index=index, item=item)
        self._emit(f"response.{kind}.in_progress", **place)
        if given := next((name for name in ("code", "arguments") if name in item), None):
            self._emit(f"response.{kind}_{given}.delta", **place, delta=item[given])
            self._emit(f"response.{kind}_{given}.done", **place, **{given: item[given]})
        if kind in WORKING:
            self._emit(f"response.{kind}.{WORKING[kind]}", **place)
        return item

    def close_call(self, gained: Json) -> None:
        item: Json = self._call | {"status": "completed"} | gained
        item, index, self._call = item if self._with_passages else without_passages(item), len(self._done), {}
        if item["status"] == "completed" or item["type"] == "mcp_call":
            name = "completed" if item["status"] == "completed" else "failed"
            self._emit(f"response.{item['type']}.{name}", item_id=item["id"], output_index=index)
        self._emit("response.output_item.done", output_index=index, item=item)
        self._done.append(item)

    @property
    def _finish_reason(self) -> str | None:
        return None if self.goes_on else super()._finish_reason

    def _begin(self, event: Event) -> None:
        super()._begin(event)
        for item in self.ahead:
            self.open_call(item | {"results": []})
            self.close_call({"results": item["results"]})

    def _close(self, status: str) -> None:
        if self._call:
            self.close_call({"status": "incomplete"})
        if (draft := self._draft) and draft.kind == "message":
            draft.annotations = cite("".join(draft.pieces), self.sources)
            for index, each in enumerate(draft.annotations):
                self._emit(
                    "response.output_text.annotation.added",
                    **self._place(draft),
                    annotation_index=index,
                    annotation=each,
                )
        super()._close(status)

    def _usage(self, reasoning_tokens: int) -> Json:
        usage = super()._usage(reasoning_tokens)
        usage["input_tokens_details"]["cached_tokens"] += self._earlier_cached
        return usage | {name: usage[name] + self._earlier_prompts for name in ("input_tokens", "total_tokens")}
