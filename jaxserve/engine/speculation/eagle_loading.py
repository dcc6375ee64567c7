"""Loads an EAGLE-3 head onto one device."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxserve.engine.config import EngineConfig
from jaxserve.engine.source import ModelSource
from jaxserve.engine.startup import nothing_left_behind
from jaxserve.models import loading
from jaxserve.models.decoder import CausalLM, split_model
from jaxserve.models.eagle import EagleConfig, EagleHead, whole_matrix
from jaxserve.models.eagle_files import EMBEDDING, HeadFiles
from jaxserve.models.layers import Linear
from jaxserve.models.quantization import AT_LOAD, quantized
from jaxserve.models.weights import Matrix, Source, Vector
from jaxserve.runner import kernels, restart
from jaxserve.runner.eagle import Drafting, HeadPrograms, HeadRunner
from jaxserve.runner.shapes import Shapes
from jaxserve.runner.versions import default_settings
from pallas_kernels import Kernels
from sharding import Layout


@default_settings()
@nothing_left_behind()
def load_head(
    config: EngineConfig, target: ModelSource, head: EagleConfig, layout: Layout, shapes: Shapes
) -> HeadRunner:
    """In the model's dtype, and in int8 if the model is quantized in any way: a slower head would not pay."""
    layer = replace(head.layer, quantization=AT_LOAD["int8"] if target.config.quantization else None)
    head, dtype = replace(head, layer=layer), target.dtype
    files = None if config.load_format == "dummy" else HeadFiles(str(config.speculate))
    network, ids = EagleHead(head, shapes.max_model_len), np.arange(head.draft_vocab_size, dtype=np.int32)
    own = quantized(whole_matrix(EMBEDDING, layer.vocab_size, layer.hidden_size), layer.quantization, table=True)
    embedding, read = Linear(own), None
    if files:
        borrows = EMBEDDING not in files.entries and head.tap_size == layer.hidden_size
        files.check_against([*split_model(network)[0], *[own] * (not borrows)])
        ids, read = files.target_ids(head), loading.reader(files)
        if borrows:
            embedding, read = _with_embedding_of(target, layout, read)
    recipes, assemble = split_model(Drafting(network, embedding, ids))
    kept = restart.open_cache(config.restart_cache, config.restart_cache_gb)

    def build(ops: Kernels) -> HeadRunner:
        weights = loading.load_weights(recipes, read, layout, ops, dtype)
        tapped = len(head.taps) * head.tap_size
        return HeadRunner(HeadPrograms(assemble, weights, layout, ops, dtype, shapes, tapped), kept)

    chosen = kernels.choose(config.kernels, layout.mesh, layout.exact, layer.active_per_layer * dtype.itemsize)
    return kernels.with_fallback(chosen, lambda ops: kernels.first_failure(ops, layer, layout, dtype, shapes), build)


def _with_embedding_of(target: ModelSource, layout: Layout, own: loading.Read) -> tuple[Linear, loading.Read]:
    """Most heads are published without one. It is a copy, since the model's may be split over the mesh."""
    model = CausalLM(target.config, layout, 1)
    table, theirs = model.embedding.weight.get_value(), target.open_weights(split_model(model)[0]).read
    assert theirs is not None

    def read(recipe: Matrix | Vector, source: Source, *where: Any) -> Any:
        return (theirs if source in table.sources else own)(recipe, source, *where)

    return model.embedding, read
