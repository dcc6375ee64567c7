# The whole assistant on one machine, with small models and embedded stores. docs/assistant.md describes the keys.
#   pip install ".[assistant]"       # and espeak-ng from your system's packages, for the voice
#   jaxserve serve --config configs/assistant.yaml
# Then open http://127.0.0.1:8000/.
max-model-len: 4096
max-num-seqs: 16
models:
  - model: HuggingFaceTB/SmolLM2-360M-Instruct
    served-model-name: smollm2
  - model: HuggingFaceTB/SmolVLM-256M-Instruct
    served-model-name: smolvlm
  - model: sentence-transformers/all-MiniLM-L6-v2
    served-model-name: embedder
  - model: cross-encoder/ms-marco-MiniLM-L6-v2
    served-model-name: reranker
  - model: cross-encoder/nli-MiniLM2-L6-H768
    served-model-name: nli

assistant:
  defaults:
    system_prompt: You are a helpful assistant. Answer briefly.
    safety: standard
  safety:
    checks:
      secrets: {rules: secrets}
      personal_data: {rules: personal_data}
      jailbreak: {rules: jailbreak}
      violence:
        nli: nli
        hypotheses: [The speaker wants to hurt someone., The speaker threatens to kill a person.]
        threshold: 0.7
    policies:
      standard:
        input: {jailbreak: block, secrets: redact, personal_data: flag, violence: flag}
        tool: {jailbreak: block, secrets: redact}
        output: {secrets: redact}
  retrieval:
    embedder: embedder
    reranker: reranker
    passages: 3  # a model this small recites all that it is given
  semantic_cache: {}
  tools:
    python: {}
    # web_search: {provider: searxng, url: "http://127.0.0.1:8888/search"}
    # mcp: {clock: {command: [python, clock_server.py]}}
  images:
    detail: low  # one tile for an image, where `high` makes up to 17
  speech:
    transcriber: openai/whisper-tiny
    voices:
      ljspeech: rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx
