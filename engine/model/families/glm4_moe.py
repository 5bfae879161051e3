"""GLM-4.5 and later: DeepSeek-V3's experts, around grouped attention with a partial rope."""

from typing import Any

from ..spec import ModelSpec
from .deepseek_v3 import read_around
from .modules import QKV_PROJECTIONS
from .settings import read_attention


def read_spec(config: Any) -> ModelSpec:
    attention = read_attention(config, qk_norm=config.use_qk_norm, may_be_partial=True)
    return read_around(attention, config, biased=QKV_PROJECTIONS if config.attention_bias else ())
