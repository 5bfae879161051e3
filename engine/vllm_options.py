"""vLLM's options in kvbaton's terms, for flags and for the hints in a config's errors. docs/from-vllm.md lists them."""

# vLLM's name, and the config key that does the same.
EQUIVALENTS = {
    "allowed_origins": "server.cors_origins",
    "api_key": "server.api_key",
    "api_server_count": "server.processes",
    "block_size": "kv.block_size",
    "data_parallel_size": "workers",
    "gpu_memory_utilization": "kv.gpu_memory_utilization",
    "host": "server.host",
    "kv_cache_dtype": "kv.dtype",
    "kv_cache_memory_bytes": "kv.memory",
    "lora_modules": "adapters",
    "max_num_batched_tokens": "chunk_tokens",
    "max_num_seqs": "max_batch",
    "otlp_traces_endpoint": "tracing.otlp_endpoint",
    "pipeline_parallel_size": "pipeline_parallel",
    "port": "server.port",
    "tensor_parallel_size": "tensor_parallel",
}

_TOOLS = "none is needed: tool calls are always read, in the format that the chat template shows"
_LOGS = "none is needed: the log has one line for each request, and never its text"
_ADAPTERS = "none is needed: every worker holds all of the `adapters`, whatever their ranks"
_GRAMMARS = "none is needed: structured output is always on, through llguidance"

# The options that have no such key, each with what to do instead.
ADVICE = {
    "async_scheduling": "none is needed: steps overlap wherever they can",
    "attention_backend": "set `attention`",
    "cpu_offload_gb": "weights cannot be offloaded; `kv.host_memory` keeps more KV in host memory",
    "disable_log_requests": _LOGS,
    "disable_log_stats": _LOGS,
    "distributed_executor_backend": "none is needed: workers always run on Ray, and `--address` joins an existing one",
    "download_dir": "set the environment variable HF_HUB_CACHE on each node",
    "enable_auto_tool_choice": _TOOLS,
    "enable_chunked_prefill": "none is needed: prefill is always chunked, and `slo.gap_ms` sizes the chunks",
    "enable_log_requests": _LOGS,
    "enable_lora": "none is needed: name the adapters in `adapters`",
    "enable_prefix_caching": "none is needed: prefixes are always cached, and a request's `cache_salt` keeps it apart",
    "enable_prompt_tokens_details": "none is needed: usage always has `cached_tokens`",
    "enforce_eager": "there is no such switch: nothing is compiled ahead, and GPUs always capture their decode steps",
    "generation_config": "the model's own sampling defaults always apply, and a request can override each",
    "guided_decoding_backend": _GRAMMARS,
    "kv_transfer_config": "none is needed: `ratio` splits prefill from decode, and each pair's link is chosen for it",
    "load_format": "none is needed: weights are always read from safetensors",
    "max_cpu_loras": _ADAPTERS,
    "max_lora_rank": _ADAPTERS,
    "max_loras": _ADAPTERS,
    "reasoning_parser": "none is needed: reasoning is split off when the chat template has <think> tags",
    "scheduling_policy": "none is needed: a request's `priority` is always honoured",
    "seed": "give each request its own `seed`",
    "speculative_config": "set `speculation.draft` to ngram or a draft model, and `speculation.tokens`",
    "ssl_certfile": "the server speaks plain HTTP: put TLS in front of it",
    "ssl_keyfile": "the server speaks plain HTTP: put TLS in front of it",
    "structured_outputs_config": _GRAMMARS,
    "swap_space": "set `kv.host_memory`, such as 4GiB",
    "tokenizer": "the model's own tokenizer is always used: put another in a copy of the model's folder",
    "tool_call_parser": _TOOLS,
    "trust_remote_code": "none is needed: a model's own code is never run",
}


def hint_for(name: str) -> str | None:
    """What to do in place of one of vLLM's options, which may be written with dashes. None if it is not known."""
    name = name.replace("-", "_")
    if name in EQUIVALENTS:
        return f"write it as '{EQUIVALENTS[name]}'"
    return ADVICE.get(name)
