# SmolLM2-360M on a laptop or a small CPU server, for callers on the same machine.
#   jaxserve serve --config configs/smollm2-360m-cpu.yaml
model: HuggingFaceTB/SmolLM2-360M-Instruct
served-model-name: smollm2-360m
max-model-len: 4096
max-num-seqs: 16
enable-prefix-caching: true
grpc-port: 50051
port: 8000
