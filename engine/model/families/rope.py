"""Reads a rotary embedding from a transformers config. Transformers itself works out the scaled frequencies."""

from dataclasses import replace
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..spec import RopeSpec, ShortRope
from .unsupported import UnsupportedError

# `dynamic` changes its frequencies with every token of a long sequence, which would invalidate cached keys.
_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")


def read_rope(config: Any, layer_type: str | None, may_be_partial: bool) -> RopeSpec:
    """`layer_type` is for a config with a rope for each. Only some families' code can turn part of a head."""
    settings = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    rope_type = settings.get("rope_type")
    if rope_type not in _TYPES:
        raise UnsupportedError(f"the rope type {rope_type!r}", ", ".join(_TYPES))
    num_dims = int(config.head_dim * (settings.get("partial_rotary_factor") or 1))
    if rope_type == "proportional":  # its pairs span the whole head, and the last of them have no frequency
        num_dims = config.head_dim
    if num_dims != config.head_dim and not may_be_partial:
        raise UnsupportedError("a partial rotary embedding", "rotating the whole head in this family")
    if config.head_dim % 2 or num_dims % 2 or not 0 < num_dims <= config.head_dim:
        raise UnsupportedError(f"a rotary embedding over {num_dims} of {config.head_dim} dims", "whole pairs of dims")

    def of_length(length: int | None) -> RopeSpec:
        if rope_type == "default":
            exponents = torch.arange(0, num_dims, 2).float() / num_dims
            frequencies, scale = 1.0 / settings["rope_theta"] ** exponents, 1.0
        else:
            frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](config, seq_len=length, layer_type=layer_type)
        still = (0.0,) * ((config.head_dim - num_dims) // 2)
        return RopeSpec((*frequencies.tolist(), *still), float(scale), num_partial_dims=num_dims if still else None)

    if rope_type != "longrope":
        return of_length(None)
    short_length = settings["original_max_position_embeddings"]
    return replace(of_length(short_length + 1), short=ShortRope(short_length, of_length(short_length)))


def read_max_positions(config: Any) -> int:
    settings = config.rope_parameters
    max_positions: int = config.max_position_embeddings
    if settings.get("rope_type") == "yarn" and settings.get("factor"):  # Qwen's add YaRN and leave the old limit
        return max(max_positions, int(settings["factor"] * settings["original_max_position_embeddings"]))
    return max_positions
