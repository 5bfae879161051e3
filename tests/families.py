"""A tiny checkpoint of each family, saved by transformers itself, with awkward sizes and every weight random."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.checkpoints import EOS_ID, write_tokenizer

COMMON = {
    "vocab_size": 275,
    "hidden_size": 72,
    "intermediate_size": 86,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": EOS_ID,
    "pad_token_id": None,
}
BIASED = {"attention_bias": True}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.17, "residual_multiplier": 0.6, "logits_scaling": 2.5}
EXPERTS = {"num_local_experts": 7, "num_experts_per_tok": 3}
SLIDING = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
# Two full layers and three sliding ones, so that the last group has room to spare.
GROUPED = {"num_hidden_layers": 5, "layer_types": ["sliding_attention", "full_attention"] * 2 + ["sliding_attention"]}
GEMMA3 = SLIDING | {"query_pre_attn_scalar": 27, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0 + index / 8 for index in range(12)],
    "long_factor": [1.0 + index for index in range(12)],
}
DEEPSEEK_EXPERTS = {"moe_intermediate_size": 22, "n_shared_experts": 2, "routed_scaling_factor": 1.5} | {
    "n_routed_experts": 20,
    "n_group": 5,
    "topk_group": 2,
    "num_experts_per_tok": 5,
    "first_k_dense_replace": 1,
}
LATENT = {"kv_lora_rank": 38, "q_lora_rank": 21, "qk_rope_head_dim": 12, "qk_nope_head_dim": 11, "v_head_dim": 13}
YARN = {
    "rope_type": "yarn",
    "factor": 8.0,
    "original_max_position_embeddings": 128,
    "mscale": 0.5,
    "mscale_all_dim": 1.0,
}
GEMMA4 = {"sliding_window": 7, "global_head_dim": 24, "vocab_size_per_layer_input": COMMON["vocab_size"]}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 3,
    "linear_value_head_dim": 18,
}
QWEN_EXPERTS = {"num_experts": 19, "num_experts_per_tok": 4, "moe_intermediate_size": 34}
SHARED_EXPERT = {"shared_expert_intermediate_size": 26}
QWEN_VISION = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 72}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28}

# By `model_type`. A multimodal model has the settings of its text model and of its vision model.
FAMILIES = {
    "deepseek_v3": BIASED
    | DEEPSEEK_EXPERTS
    | LATENT
    | {"head_dim": 12, "num_key_value_heads": 6, "rope_parameters": YARN},
    "gemma3": ({"model_type": "gemma3_text", **GEMMA3}, {"model_type": "siglip_vision_model", **VISION}),
    "gemma3_text": GEMMA3 | GROUPED | BIASED | {"final_logit_softcapping": 4.0},
    # Like the small models, with shared KV and an input for each layer.
    "gemma4": (
        {"model_type": "gemma4_text", "hidden_size_per_layer_input": 10, "use_double_wide_mlp": True, "pad_token_id": 0}
        | {"num_hidden_layers": 4, "layer_types": SLIDING["layer_types"] * 2, "num_kv_shared_layers": 2}
        | GEMMA4,
        {
            "model_type": "gemma4_vision",
            "num_key_value_heads": 1,
            "head_dim": 8,
            "position_embedding_size": 4,
            **VISION,
        },
    ),
    # Like the large ones, with experts, and one projection for the keys and values of a full layer.
    "gemma4_text": GEMMA4
    | {"num_hidden_layers": 3, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
    | {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 22}
    | {"final_logit_softcapping": 4.0, **BIASED},
    "glm4_moe": BIASED | DEEPSEEK_EXPERTS | {"use_qk_norm": True},
    "gpt_oss": SLIDING | EXPERTS | {"swiglu_limit": 1.5},
    "granite": GRANITE | BIASED | {"mlp_bias": True},
    "granitemoe": GRANITE | EXPERTS | {"tie_word_embeddings": True},
    "llama": BIASED | {"mlp_bias": True},
    "mistral": {"sliding_window": 151},
    "mistral3": ({"model_type": "mistral", "sliding_window": None}, {"model_type": "pixtral", **VISION}),
    "mixtral": EXPERTS,
    "phi3": {"hidden_size": 192, "head_dim": 32, "original_max_position_embeddings": 8, "rope_parameters": LONGROPE},
    "qwen2": SLIDING | {"use_sliding_window": True},
    "qwen3": BIASED,
    "qwen3_5": ({"model_type": "qwen3_5_text", **HYBRID}, QWEN_VISION),
    "qwen3_5_moe": ({"model_type": "qwen3_5_moe_text", **HYBRID, **QWEN_EXPERTS, **SHARED_EXPERT}, QWEN_VISION),
    "qwen3_5_moe_text": HYBRID | QWEN_EXPERTS | SHARED_EXPERT,
    "qwen3_5_text": HYBRID
    | BIASED
    | {"linear_key_head_dim": 6, "linear_value_head_dim": 7, "linear_conv_kernel_dim": 3},
    "qwen3_moe": QWEN_EXPERTS | {"mlp_only_layers": [1]},
    "qwen3_next": HYBRID | QWEN_EXPERTS | SHARED_EXPERT | {"mlp_only_layers": [1], "norm_topk_prob": False},
}


def saved_checkpoint(folder, family, **overrides):
    settings = FAMILIES[family]
    if isinstance(settings, tuple):
        text, vision = settings
        config = AutoConfig.for_model(family, text_config=COMMON | text | overrides, vision_config=dict(vision))
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **COMMON | settings | overrides))
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        tensor.copy_(_random_like(name, tensor, generator))
    model.bfloat16().save_pretrained(folder)
    write_tokenizer(folder)
    return folder


def _random_like(name, tensor, generator):
    """Large enough that attention is sharp, and that each part of the model shows in the logits."""
    noise = torch.randn(tensor.shape, generator=generator)
    if "A_log" in name:
        return noise - 2  # some heads remember for long
    if "norm" in name or name.endswith(("scale", "scalar")):
        return tensor + 0.2 * noise  # around whichever value changes nothing
    if "sinks" in name:
        return 2 + noise
    if "bias" in name:
        return 0.2 * noise
    gain = 3 if "embed" in name or "lm_head" in name else 1.3
    return gain * tensor.shape[-1] ** -0.5 * noise
