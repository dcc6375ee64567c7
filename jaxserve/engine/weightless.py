"""A model's tokenizer and limits without its weights: enough to check and count prompts."""

from jaxserve.engine.config import EngineConfig
from jaxserve.engine.opening import Engine, open_engine
from jaxserve.engine.source import ModelSource, find, open_source
from jaxserve.engine.tokenizing import Tokenizing
from jaxserve.models.encoders.families import is_encoder
from jaxserve.protocol import ModelInfo


class Weightless(Tokenizing):
    def __init__(self, config: EngineConfig, source: ModelSource) -> None:
        self._tokenizer = source.tokenizer
        self._info = ModelInfo(
            model=config.served_model_name or config.model,
            max_model_len=config.max_model_len or source.config.max_positions,
            vocab_size=source.config.vocab_size,
            eos_token_ids=source.eos_token_ids,
            prefix_caching=False,
            sees_images=bool(source.open_sight),
            **dict.fromkeys(("fingerprint", "dtype", "kernels", "determinism", "mesh", "device"), ""),  # type: ignore[arg-type]
            **dict.fromkeys(("page_size", "num_pages", "max_num_seqs"), 1),  # type: ignore[arg-type]
        )

    def failure(self) -> None:
        return None

    def close(self) -> None:
        """It holds nothing."""


def open_weightless(config: EngineConfig) -> Weightless | Engine:
    """An encoder is small, and is loaded whole."""
    found = find(config.model, config.revision)
    return open_engine(config, found) if is_encoder(found.settings) else Weightless(config, open_source(config, found))
