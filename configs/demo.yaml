# What `make demo` runs. Its prompt is short enough for the decode worker to prefill, which would hide the handoff.
model: HuggingFaceTB/SmolLM2-135M-Instruct
ratio: 1:1
local_prefill: never
