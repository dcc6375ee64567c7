"""`jaxserve generate` and `jaxserve chat`, on a local model or a running server."""

import contextlib
import json
import logging
import sys
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxserve.cli import opening, terminal
from jaxserve.cli.flags import ConfigFile, with_settings
from jaxserve.cli.serve import Model
from jaxserve.cli.settings import SamplingFlags, pick
from jaxserve.protocol import (
    ConfigError,
    InvalidRequest,
    Message,
    MessageDelta,
    Overloaded,
    SamplingParams,
    checks,
    limits,
)

if TYPE_CHECKING:
    from jaxserve.protocol.frontend import Frontend

logger = logging.getLogger("jaxserve")


@with_settings(SamplingFlags, *opening.FLAGS)
def generate(
    words: Annotated[
        list[str],
        typer.Argument(metavar="[MODEL] PROMPT", help="--server needs no MODEL. A PROMPT of - reads standard input."),
    ],
    as_chat: Annotated[bool, typer.Option("--chat", help="Send the prompt as a user's message.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the whole result as JSON.")] = False,
    config: ConfigFile = None,
    **given: Any,
) -> None:
    """Continue one prompt."""
    if len(words) > 2:
        raise ConfigError(f"expected MODEL and PROMPT, got {len(words)} arguments; put the prompt in quotes")
    if len(words) == 1 and config is None and "server" not in given:
        raise ConfigError("expected MODEL and PROMPT, got one argument; give both, or a PROMPT and --server HOST:PORT")
    text = checks.text("the prompt", _read_input() if words[-1] == "-" else words[-1], limits.MAX_PROMPT_CHARS)
    messages, sampling = [{"role": "user", "content": text}], _sampling(given)
    with opening.frontend(words[0] if len(words) == 2 else None, config, given) as llm:
        if as_json:
            (output,) = llm.chat(messages, sampling) if as_chat else llm.generate(text, sampling)
            print(json.dumps(asdict(output)))
        else:
            _answer(llm, messages if as_chat else text, sampling)


@with_settings(SamplingFlags, *opening.FLAGS)
def chat(
    model: Model = None,
    system: Annotated[str | None, typer.Option("--system", help="The system message.")] = None,
    config: ConfigFile = None,
    **given: Any,
) -> None:
    """Talk with a model. Ctrl-C stops an answer, /reset forgets the conversation, and /exit or Ctrl-D ends it."""
    start = [] if system is None else [{"role": "system", "content": system}]
    sampling, interactive = _sampling(given), sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (importing it gives input() line editing and history)
    with opening.frontend(model, config, given) as llm:
        llm.tokenize([*start, {"role": "user", "content": "Hi"}])  # fails now if the model cannot chat
        logger.info("Chatting with %s. /reset forgets the conversation; /exit or Ctrl-D ends it.", llm.info().model)
        history = start
        while (line := _next_line(interactive)) not in (None, "/exit"):
            if line == "/reset":
                history = start
            elif line:
                asked = [*history, {"role": "user", "content": line}]
                try:
                    history = [*asked, _answer(llm, asked, sampling).to_dict()]
                except (InvalidRequest, Overloaded, KeyboardInterrupt) as error:
                    if not interactive:
                        raise
                    cause = "stopped" if isinstance(error, KeyboardInterrupt) else error
                    logger.warning("%s. That turn is left out; /reset starts again.", cause)


def _sampling(given: dict[str, Any]) -> SamplingParams:
    return SamplingParams(**asdict(SamplingFlags(**pick(SamplingFlags, given))))


def _answer(llm: "Frontend", prompt: Any, sampling: SamplingParams) -> Message:
    """Streams the answer to standard output, any reasoning to standard error, and the figures to the log."""
    events, message, start = [], Message(), time.perf_counter()
    try:
        with contextlib.closing(llm.stream(prompt, sampling)) as stream:
            for event in stream:
                delta = event.message or MessageDelta(content=event.text)
                ends_reasoning = delta.content and not message.content and (message.reasoning or delta.reasoning)
                if aside := delta.reasoning + ("\n\n" if ends_reasoning else ""):
                    print(terminal.printable(aside), end="", file=sys.stderr, flush=True)
                terminal.write(delta.content)
                message.add(delta)
                events.append(event)
    finally:
        if events:
            terminal.write("\n")
    tokens, seconds = sum(len(event.token_ids) for event in events), time.perf_counter() - start
    cut = ", cut off by its length" if events[-1].finish_reason == "length" else ""
    logger.info("(%d tokens in %.2f s, seed %d%s)", tokens, seconds, events[-1].seed, cut)
    return message


def _next_line(interactive: bool) -> str | None:
    try:
        return input("> " if interactive else "").removeprefix("\ufeff").strip()
    except UnicodeDecodeError:
        raise InvalidRequest(f"standard input is not {sys.stdin.encoding} text") from None
    except EOFError:
        terminal.write("\n" * interactive)
        return None


def _read_input() -> str:
    data = sys.stdin.buffer.read(4 * limits.MAX_PROMPT_CHARS + 4)
    try:
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"standard input is not UTF-8 text, at byte {error.start}") from None
