"""Builds a `Tokenizer` from the files of a Hugging Face folder."""

import os
import reprlib
from pathlib import Path
from typing import Any

import tokenizers

from jaxserve.protocol import ConfigError
from jaxserve.text import files
from jaxserve.text.sentencepiece_model import mark_spaces, read_sentencepiece
from jaxserve.text.template import ChatTemplate
from jaxserve.text.tokenizer import ImagePlaces, Tokenizer
from jaxserve.text.turns import DETECTED, Parsers

_CONFIG = "tokenizer_config.json"
_TEMPLATES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    _CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    *_TEMPLATES.values(),
)
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def load_tokenizer(
    folder: Path,
    *,
    chat_template: str | None = None,
    required: bool = True,
    parsers: Parsers = DETECTED,
    images: ImagePlaces | None = None,
) -> Tokenizer:
    """`chat_template`, a template or a file's name, replaces the model's.

    Unless one is `required`, a folder with no tokenizer gives one that refuses text and decodes to nothing.
    """
    folder = Path(folder)
    config = files.read_object(folder / _CONFIG)
    for name in ("add_bos_token", "add_eos_token", "add_prefix_space", "legacy"):
        if not isinstance(config.get(name), bool | None):
            raise files.damaged(folder / _CONFIG, f"{name} is {reprlib.repr(config[name])}, not true or false")
    sources, origin = _model_templates(folder, config) if chat_template is None else _given_template(chat_template)

    names: dict[str, str] = {}
    if files.present(path := folder / "tokenizer.json"):
        encoder = read_tokenizer_json(path, config)
    elif files.present(path := folder / "tokenizer.model"):
        encoder, names = read_sentencepiece(path, config)
    elif required:
        raise ConfigError(f"{folder} has no tokenizer.json or tokenizer.model; copy one in from the model's source")
    else:
        return Tokenizer(None, ChatTemplate(sources, {}, origin))

    names = add_tokens(encoder, folder, config, names)
    if path.name == "tokenizer.model":  # a tokenizer.json says by itself what goes around a text
        _add_bos_and_eos(encoder, config, names)
    eos = encoder.token_to_id(names["eos_token"]) if "eos_token" in names else None
    template = ChatTemplate(sources, names, origin, sees_images=bool(images))
    try:
        return Tokenizer(encoder, template, frozenset(() if eos is None else {eos}), parsers, images)
    except ConfigError:  # a ValueError too, but no fault of the file
        raise
    except ValueError as error:
        raise ConfigError(f"{path} is not supported: {error}") from None


def read_tokenizer_json(path: Path, config: dict[str, Any]) -> tokenizers.Tokenizer:
    text = files.read_text(path)
    try:
        encoder = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise files.damaged(path, f"it is not a whole tokenizer ({error})") from None
    # Settings left over from training would cut or pad a prompt, or split it at random.
    encoder.no_truncation()
    encoder.no_padding()
    if getattr(encoder.model, "dropout", None):
        encoder.model.dropout = None
    # Llama 2's file puts a space after every special token. transformers lets the config's `legacy` decide.
    llama = config.get("tokenizer_class") in ("LlamaTokenizer", "LlamaTokenizerFast")
    if llama and encoder.normalizer is not None and b'"Prepend"' in encoder.normalizer.__getstate__():
        encoder.normalizer = None
        mark_spaces(encoder, config)
    return encoder


def add_tokens(
    encoder: tokenizers.Tokenizer, folder: Path, config: dict[str, Any], defaults: dict[str, str]
) -> dict[str, str]:
    """Adds the tokens that only the side files list. Returns the named ones, such as `eos_token`."""
    path = folder / _CONFIG
    specials = {name: (path, value) for name, value in (defaults | config).items()}
    if "added_tokens_decoder" in config:
        table = config["added_tokens_decoder"]
        if not isinstance(table, dict):
            raise files.damaged(path, "added_tokens_decoder is not an object")
        listed = list(table.items())
    else:  # older folders keep the same facts in two more files
        path = folder / "special_tokens_map.json"
        specials |= {name: (path, value) for name, value in files.read_object(path).items()}
        path = folder / "added_tokens.json"
        listed = [(str(token_id), content) for content, token_id in files.read_object(path).items()]

    named = {name: _token(*specials[name], True) for name in _NAMED_TOKENS if specials.get(name, (path, None))[1]}
    special = list(named.values())
    for name in ("additional_special_tokens", "extra_special_tokens"):
        source, values = specials.get(name, (path, None))
        if not isinstance(values, list | dict | None):
            raise files.damaged(source, f"{name} is not a list")
        special += [_token(source, v, True) for v in (values.values() if isinstance(values, dict) else values or ())]

    if not all(key.isdecimal() and len(key) < 10 for key, _ in listed):
        raise files.damaged(path, "an added token's id is not a whole number")
    contents = {token.content for token in special}
    added = {int(key): _token(path, value, isinstance(value, str) and value in contents) for key, value in listed}
    new = {i: token.content for i, token in added.items() if encoder.token_to_id(token.content) is None}
    encoder.add_tokens([added[token_id] for token_id in sorted(added)])
    for token_id, content in new.items():
        if (actual := encoder.token_to_id(content)) != token_id:
            raise files.damaged(path, f"it gives {content!r} the id {token_id}, but the next free id is {actual}")
    known = {token.content for token in encoder.get_added_tokens_decoder().values()}
    encoder.add_tokens([token for token in special if token.content not in known])
    return {name: token.content for name, token in named.items()}


def _token(path: Path, value: Any, special: bool) -> tokenizers.AddedToken:
    entry = value if isinstance(value, dict) else {"content": value}
    content, flags = entry.get("content"), {flag: entry[flag] for flag in _TOKEN_FLAGS if flag in entry}
    if not isinstance(content, str) or not content or not all(isinstance(flag, bool) for flag in flags.values()):
        raise files.damaged(path, f"{reprlib.repr(value)} is not a token")
    return tokenizers.AddedToken(content, **(flags | {"special": special or flags.get("special", False)}))


def _add_bos_and_eos(encoder: tokenizers.Tokenizer, config: dict[str, Any], names: dict[str, str]) -> None:
    bos, eos = ([name] if config.get(f"add_{name}") and name in names else [] for name in ("bos_token", "eos_token"))
    encoder.post_processor = tokenizers.processors.TemplateProcessing(
        single=[*bos, "$A", *eos], special_tokens=[(name, encoder.token_to_id(names[name])) for name in bos + eos]
    )


def _model_templates(folder: Path, config: dict[str, Any]) -> tuple[dict[str, str], str]:
    """The templates by name, and where they came from."""
    paths = {name: folder / file for name, file in _TEMPLATES.items() if files.present(folder / file)}
    if paths:
        return {name: _read_template(path) for name, path in paths.items()}, " or ".join(map(str, paths.values()))
    if files.present(path := folder / "chat_template.json"):
        return _templates_in(path, files.read_object(path), required=True), str(path)
    return _templates_in(folder / _CONFIG, config, required=False), str(folder / _CONFIG)


def _given_template(given: str) -> tuple[dict[str, str], str]:
    if os.path.isfile(name := os.path.expanduser(given)):
        path = Path(name)
        if path.suffix.lower() == ".json":
            return _templates_in(path, files.read_object(path), required=True), given
        return {"default": _read_template(path)}, given
    if "{{" not in given and "{%" not in given:
        raise ConfigError(f"chat_template {given[:200]!r} is neither a file nor a Jinja template; check the path")
    return {"default": given}, "the chat_template setting"


def _read_template(path: Path) -> str:
    if not (source := files.read_text(path)).strip():
        raise files.damaged(path, "it is empty")
    return source


def _templates_in(path: Path, holder: dict[str, Any], *, required: bool) -> dict[str, str]:
    value = holder.get("chat_template")
    if not value:
        if required:
            raise files.damaged(path, "it has no chat_template")
        return {}
    if isinstance(value, str):
        return {"default": value}
    if isinstance(value, list) and all(isinstance(entry, dict) and "name" in entry for entry in value):
        value = {str(entry["name"]): entry.get("template") for entry in value}
    if not isinstance(value, dict) or not all(isinstance(source, str) for source in value.values()):
        raise files.damaged(path, "chat_template is neither a string nor a list of {name, template}")
    return value
