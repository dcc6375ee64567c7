"""Text to token ids and back: tokenizers, chat templates, detokenizing and stop strings. No JAX."""

from jaxserve.text.loading import TOKENIZER_FILES, load_tokenizer
from jaxserve.text.stream import TextStream
from jaxserve.text.tokenizer import Tokenizer

__all__ = ["TOKENIZER_FILES", "TextStream", "Tokenizer", "load_tokenizer"]
