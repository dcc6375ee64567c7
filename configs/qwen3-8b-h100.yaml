# Qwen3-8B on one 80 GB NVIDIA GPU. It needs the `cuda` extra.
#   jaxserve serve --config configs/qwen3-8b-h100.yaml
model: Qwen/Qwen3-8B
served-model-name: qwen3-8b
dtype: bfloat16
max-model-len: 32768
max-num-seqs: 256
gpu-memory-utilization: 0.9
grace-period: 120  # long answers need it; give the process 5 s more than this before it is killed

# To let other machines in:
# host: 0.0.0.0
# api-key: a-long-random-string
# ssl-certfile: server.crt
# ssl-keyfile: server.key
