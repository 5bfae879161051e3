"""The supported families, by the `model_type` in config.json."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from ..spec import ModelSpec
from . import (
    deepseek_v3,
    gemma3,
    gemma4,
    glm4_moe,
    gpt_oss,
    granite,
    llama,
    mistral,
    mixtral,
    multimodal,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    qwen3_next,
)


@dataclass(frozen=True)
class Family:
    architecture: str  # as config.json lists it under `architectures`
    read_spec: Callable[[Any], ModelSpec]  # reads a transformers config as that family's own code does


def _nested(text_type: str, read_text: Callable[[Any], ModelSpec]) -> Callable[[Any], ModelSpec]:
    return partial(multimodal.read_spec, text_type, read_text)


FAMILIES = {
    "deepseek_v3": Family("DeepseekV3ForCausalLM", deepseek_v3.read_spec),
    "gemma3": Family("Gemma3ForConditionalGeneration", _nested("gemma3_text", gemma3.read_spec)),
    "gemma3_text": Family("Gemma3ForCausalLM", gemma3.read_spec),
    "gemma4": Family("Gemma4ForConditionalGeneration", _nested("gemma4_text", gemma4.read_spec)),
    "gemma4_text": Family("Gemma4ForCausalLM", gemma4.read_spec),
    "glm4_moe": Family("Glm4MoeForCausalLM", glm4_moe.read_spec),
    "gpt_oss": Family("GptOssForCausalLM", gpt_oss.read_spec),
    "granite": Family("GraniteForCausalLM", granite.read_spec),
    "granitemoe": Family("GraniteMoeForCausalLM", granite.read_moe_spec),
    "llama": Family("LlamaForCausalLM", llama.read_spec),
    "mistral": Family("MistralForCausalLM", mistral.read_spec),
    "mistral3": Family("Mistral3ForConditionalGeneration", _nested("mistral", mistral.read_spec)),
    "mixtral": Family("MixtralForCausalLM", mixtral.read_spec),
    "phi3": Family("Phi3ForCausalLM", phi3.read_spec),
    "qwen2": Family("Qwen2ForCausalLM", qwen2.read_spec),
    "qwen3": Family("Qwen3ForCausalLM", qwen3.read_spec),
    "qwen3_5": Family("Qwen3_5ForConditionalGeneration", _nested("qwen3_5_text", qwen3_5.read_spec)),
    "qwen3_5_moe": Family("Qwen3_5MoeForConditionalGeneration", _nested("qwen3_5_moe_text", qwen3_5.read_moe_spec)),
    "qwen3_5_moe_text": Family("Qwen3_5MoeForCausalLM", qwen3_5.read_moe_spec),
    "qwen3_5_text": Family("Qwen3_5ForCausalLM", qwen3_5.read_spec),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", qwen3_moe.read_spec),
    "qwen3_next": Family("Qwen3NextForCausalLM", qwen3_next.read_spec),
}
