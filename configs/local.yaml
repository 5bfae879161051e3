# One prefill and one decode worker on this machine. docs/configuration.md lists every key.
model: HuggingFaceTB/SmolLM2-135M-Instruct
ratio: 1:1
