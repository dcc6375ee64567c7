"""Next-token training: on whole texts, or on what the assistant says."""

from typing import Any

from jaxserve.protocol import InvalidRequest, checks
from jaxserve.tune.batches import NO_TARGET, Batch, Example
from jaxserve.tune.blueprint import Weights
from jaxserve.tune.method import Policy, Sums
from jaxserve.tune.turns import ASSISTANT, Messages, messages_of, missing, reply_chat


class NextToken(Policy):
    def loss(self, trained: Weights, frozen: Weights, batch: Batch) -> Sums:
        return {"loss": -self.logprobs(trained, frozen, batch).sum(), "count": (batch.targets != NO_TARGET).sum()}


class Pretraining(NextToken):
    def examples(self, row: dict[str, Any]) -> list[Example]:
        """A text is cut into pieces that fit a row. Every token but its first is a target once."""
        if "token_ids" in row:
            tokens = list(checks.token_ids("token_ids", row["token_ids"]))
            checks.within_vocabulary("token_ids", tokens, self.start.config.vocab_size)
        elif "text" in row:
            tokens = self.start.turns.text("text", row["text"], end=True) if row["text"] != "" else []
        else:
            raise missing(row, "text or token_ids")
        pieces = (tokens[at : at + self.start.length + 1] for at in range(0, len(tokens) - 1, self.start.length))
        return [Example.of_sequence(piece, [(1, len(piece))]) for piece in pieces]


class Supervised(NextToken):
    def examples(self, row: dict[str, Any]) -> list[Example]:
        if "messages" in row:
            return self._of_chat(row, messages_of("messages", row["messages"]), 1)
        if "prompt" not in row or "completion" not in row:
            raise missing(
                row, "messages, or prompt and completion" + " (text is for method pretrain)" * ("text" in row)
            )
        prompt, completion = row["prompt"], row["completion"]
        if isinstance(prompt, str) and isinstance(completion, str):
            tokens, start, stop = self.start.turns.completion("completion", prompt, completion)
            return [self.fitting(Example.of_sequence(tokens, [(start, stop)]))]
        return self._of_chat(row, *reply_chat("completion", prompt, completion))

    def _of_chat(self, row: dict[str, Any], messages: Messages, first: int) -> list[Example]:
        """A turn is learnt after the very tokens that would precede it when served. Where the template rewrites earlier
        turns, as those do that drop old reasoning, it therefore starts another example.
        """
        examples: list[Example] = []
        tokens: list[int] = []
        spans: list[tuple[int, int]] = []
        for index, message in enumerate(messages[first:], first):
            if message["role"] != ASSISTANT or not _counts(index, message):
                continue
            reply = self.start.turns.last_turn(row, messages[: index + 1])
            if spans and reply.tokens[: len(tokens)] == tokens:
                examples.pop()
            else:
                spans = []
            tokens, spans = reply.tokens[: reply.stop], [*spans, (reply.start, reply.stop)]
            examples.append(self.fitting(Example.of_sequence(tokens, spans), f"up to messages[{index}], the chat"))
        if not examples:
            raise InvalidRequest("there is nothing to learn: no assistant's message follows another message")
        return examples


def _counts(index: int, message: Any) -> bool:
    """OpenAI's `weight` leaves a turn out of the loss."""
    if (weight := message.get("weight")) not in (None, 0, 1):
        checks.refuse(f"messages[{index}].weight", "0 or 1", weight)
    return weight != 0
