"""The engine in this process, sampling with the weights that are being trained."""

from collections.abc import Mapping, Sequence
from typing import Any

from jaxserve.engine.llm import LLM
from jaxserve.models.peft import Adapter
from jaxserve.protocol import ConfigError, GenerationFailed, SamplingParams
from jaxserve.protocol.outputs import CompletionOutput
from jaxserve.tune import export
from jaxserve.tune.start import Start

ADAPTER = "policy"
CPU_SEQUENCES, ACCELERATOR_SEQUENCES = 64, 512


class Sampler:
    """It starts on first use, and so sizes its cache for the memory that the optimizer has left."""

    def __init__(self, start: Start) -> None:
        self.start = start
        self.sleeps = not start.network.on_cpu  # between samples, to leave the devices to the backward pass
        self.llm: LLM | None = None

    def sample(
        self, weights: Adapter | Mapping[str, Any], prompts: Sequence[list[int]], sampling: Sequence[SamplingParams]
    ) -> list[list[CompletionOutput]]:
        adapted, fresh = isinstance(weights, Adapter), self.llm is None
        llm = self.llm = self.llm or self._open(weights)
        try:
            if isinstance(weights, Adapter):
                llm.load_adapter(ADAPTER, weights, replace=True)
            elif not fresh:
                llm.update_weights(weights)
            if self.sleeps and not fresh:
                llm.wake()
        except ConfigError as error:
            raise GenerationFailed(f"the engine refused the weights: {error}") from None
        given: Any = [{"prompt_token_ids": tokens} for tokens in prompts]
        results = llm.generate(given, sampling, use_tqdm=False, lora_request=ADAPTER if adapted else None)
        if self.sleeps:
            llm.sleep()
        return [result.outputs for result in results]

    def close(self) -> None:
        if self.llm is not None:
            self.llm.close()

    def _open(self, weights: Adapter | Mapping[str, Any]) -> LLM:
        start, settings = self.start, self.start.settings
        most = CPU_SEQUENCES if start.network.on_cpu else ACCELERATOR_SEQUENCES
        sequences = -(-settings.prompts_per_step * settings.group_size // start.layout.count("batch"))
        options = {"dtype": str(start.frozen_dtype), "mesh": start.layout.mesh, "max_model_len": start.length}
        options |= {"max_num_seqs": min(sequences, most), "max_decode_steps": 1, "revision": settings.revision}
        if isinstance(weights, Adapter):
            return LLM(start.name, enable_lora=True, max_lora_rank=settings.lora_rank, max_loras=1, **options)
        config = export.plain_settings(start) | {"eos_token_id": list(start.eos_token_ids)}
        return LLM.from_weights(config, weights, start.files.tokenizer_folder, **options)
