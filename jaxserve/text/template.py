"""Renders chats with a model's Jinja template, in a sandbox, with the names that transformers gives templates."""

import json
import uuid
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from jaxserve.protocol import Chat, ConfigError, InvalidRequest, limits
from jaxserve.text.messages import in_parts, template_variables

Adapt = Callable[[dict[str, Any]], None]  # changes a chat's checked variables before the template sees them


def unchanged(variables: dict[str, Any]) -> None:
    pass


class ChatTemplate:
    """`sources` holds templates by name: `tool_use` serves chats with tools, and `default` the rest."""

    def __init__(
        self, sources: Mapping[str, str], tokens: Mapping[str, str], origin: str, sees_images: bool = False
    ) -> None:
        self._sees_images = sees_images
        self.sources = {name: source for name, source in sources.items() if name in ("default", "tool_use")}
        self.tokens = dict(tokens)  # bos_token and the like
        try:
            self._compiled = {name: _ENVIRONMENT.from_string(source) for name, source in self.sources.items()}
        except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
            line = f"line {error.lineno}: " if isinstance(error, jinja2.TemplateSyntaxError) else ""
            raise ConfigError(
                f"the chat template in {origin} is not valid Jinja ({line}{error}); "
                "repair it, or give another with --chat-template"
            ) from None

    def render(self, chat: Chat, adapt: Adapt = unchanged) -> str:
        variables: dict[str, Any] = self.tokens | template_variables(chat, self._sees_images)
        adapt(variables)
        template = self._compiled.get("tool_use" if variables["tools"] and "tool_use" in self._compiled else "default")
        if template is None:
            raise InvalidRequest(
                "this model has no chat template; send a plain prompt, or load the model with --chat-template FILE"
            )
        if not chat.continue_final_message:
            return _run(template, in_parts(variables) if self._sees_images else variables)
        # A mark finds the end of the last message. Its trailing space shows whether the template trims messages.
        mark = uuid.uuid4().hex
        last = variables["messages"][-1]
        last["content"] += mark + " "
        before, found, after = _run(template, in_parts(variables) if self._sees_images else variables).rpartition(mark)
        if not found:
            raise InvalidRequest("continue_final_message cannot work: the chat template leaves out the last message")
        before = before.replace(mark + " ", "").replace(mark, "")
        return before if after.startswith(" ") else before.rstrip()


def _run(template: jinja2.Template, variables: dict[str, Any]) -> str:
    chunks, size = [], 0
    try:
        for chunk in template.generate(variables):
            chunks.append(chunk)
            if (size := size + len(chunk)) > limits.MAX_PROMPT_CHARS:
                raise jinja2.TemplateError(f"its text passes the limit of {limits.MAX_PROMPT_CHARS} characters")
    except Exception as error:  # a template is a program, and can fail in any way on messages it did not expect
        raise InvalidRequest(f"the chat template cannot render this chat: {str(error)[:500]}") from None
    return "".join(chunks)


class _Generation(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training. Here it is only a scope."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, which is not what models were trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


_ENVIRONMENT = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
)
_ENVIRONMENT.filters["tojson"] = _tojson
_ENVIRONMENT.globals["raise_exception"] = _raise_exception
_ENVIRONMENT.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
