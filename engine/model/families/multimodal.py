"""The text model inside one that also reads images or sound. Its settings are nested, and its names longer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..spec import ModelSpec
from .settings import read_dtype
from .unsupported import UnsupportedError

_RENAMED = (
    ("language_model.lm_head.", "lm_head."),
    ("language_model.model.", "model."),
    ("language_model.", "model."),
    ("model.language_model.", "model."),
)
_IGNORED = r"(model\.)?(vision_tower|visual|multi_modal_projector|embed_vision|audio_tower|embed_audio)\."


def read_spec(text_type: str, read_text: Callable[[Any], ModelSpec], config: Any) -> ModelSpec:
    if config.text_config.model_type != text_type:
        raise UnsupportedError(f"a text model of type {config.text_config.model_type!r}", text_type)
    text = read_text(config.text_config)
    return replace(
        text,
        tensors=replace(text.tensors, renamed=_RENAMED, ignored=(*text.tensors.ignored, _IGNORED)),
        tied_head=bool(config.tie_word_embeddings or text.tied_head),
        dtype=read_dtype(config) if config.dtype else text.dtype,
    )
