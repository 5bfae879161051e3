"""Which checkpoints are written, and how."""

from dataclasses import dataclass, field

# The packers want multiples of 32. These still leave short last groups, and cuts between ranks inside a group.
SIZES = {"vocab_size": 288, "hidden_size": 192, "intermediate_size": 160}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 160}
_OUTER = "embed_tokens|lm_head"
_ROUTERS = r"\.gate\.|router"


@dataclass(frozen=True)
class Case:
    family: str
    writer: str  # as in __main__.py
    format: str  # of most matrices
    options: dict = field(default_factory=dict)  # the writer's
    overrides: dict = field(default_factory=dict)  # of the family's config
    kept: str = f"{_OUTER}|{_ROUTERS}"  # a pattern for the matrices that are left unquantized
    stacks_experts: bool = False  # although transformers saves them one by one


CASES = {
    "awq": Case("llama", "awq", "int4", kept=rf"{_OUTER}|layers\.0\.self_attn\.k_proj|layers\.1\.mlp\.down_proj"),
    "awq-fused": Case("phi3", "awq", "int4"),
    "awq-experts": Case("mixtral", "awq", "int4"),
    "gptq": Case("mistral", "gptq", "int4", {"zero_biases": True}, kept="embed_tokens"),
    "gptq-symmetric": Case("qwen2", "gptq", "int4", {"sym": True, "group_size": 32, "has_g_idx": False}),
    "gptq-8-bits": Case("llama", "gptq", "int8", {"bits": 8, "sym": True, "group_size": -1}),
    "gptq-mixed": Case("llama", "gptq", "int4", {"dynamic": {r"+:.*\.down_proj": {"bits": 8, "group_size": 32}}}),
    "gptq-ordered": Case("llama", "gptq", "int4", {"desc_act": True}),
    "gptq-v2": Case("qwen3", "gptq", "int4", {"version": "gptq_v2"}),
    "gptq-v2-ordered-experts": Case("qwen3_moe", "gptq", "int4", {"version": "gptq_v2", "desc_act": True}, _EXPERTS),
    "w4a16-nested": Case("gemma3", "compressed", "int4", {"preset": "W4A16", "group_size": 32}, kept="vision|modal"),
    "w4a16-asymmetric": Case("mixtral", "compressed", "int4", {"preset": "W4A16_ASYM", "group_size": 32}, kept=_OUTER),
    "w4a16-ordered": Case("llama", "compressed", "int4", {"preset": "W4A16", "group_size": 32, "ordered": True}),
    "w4a8": Case("llama", "compressed", "int4", {"preset": "W4A8", "group_size": 32, "storage": "int-quantized"}),
    "w8a16": Case("llama", "compressed", "int8", {"preset": "W8A16", "group_size": 32, "symmetric": False}),
    "w8a8-hybrid": Case("qwen3_next", "compressed", "int8", {"preset": "W8A8"}, _EXPERTS),
    "w8a8-asymmetric": Case("llama", "compressed", "int8", {"preset": "W8A8", "symmetric": False}),
    "mixed": Case("llama", "compressed", "int4", {"preset": "W4A16", "group_size": 32, "attention": "FP8_DYNAMIC"}),
    "fp8-static": Case("phi3", "compressed", "fp8", {"preset": "FP8"}),
    "fp8-dynamic": Case("llama", "compressed", "fp8", {"preset": "FP8_DYNAMIC"}, kept="no matrix"),
    "fp8-compressed-blocks": Case("llama", "compressed", "fp8", {"preset": "FP8_BLOCK", "block_structure": [80, 32]}),
    "fp8-blocks": Case("llama", "fp8", "fp8", {"weight_block_size": (128, 128)}),
    "fp8-blocks-latent": Case("deepseek_v3", "fp8", "fp8", {"weight_block_size": (16, 32)}),
    "fp8-blocks-stacked": Case(
        "qwen3_moe", "fp8", "fp8", {"weight_block_size": (64, 64), "scale_fmt": "ue8m0"}, _EXPERTS, stacks_experts=True
    ),
    "fp8-tensors": Case("granitemoe", "fp8", "fp8", {"weight_block_size": None}),
    "mxfp4": Case("gpt_oss", "mxfp4", "fp4", kept=f"{_OUTER}|{_ROUTERS}|self_attn"),
    "mxfp4-dense": Case("llama", "compressed", "fp4", {"preset": "MXFP4A16"}),
}
