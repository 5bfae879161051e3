"""Opens a checkpoint in the head: pins its revision, reads its config and tokenizer, and refuses what cannot run.

This is the only module that imports transformers, and it downloads no weights.
"""

import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ..errors import StartError
from .families import FAMILIES, Family
from .files import ModelFiles
from .spec import Checkpoint, ModelSpec

# The other types change their frequencies with the length of the sequence, which would invalidate cached keys.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def open_checkpoint(model: str, revision: str | None = None) -> tuple[Checkpoint, PreTrainedTokenizerFast]:
    """`model` is a folder or a hub id. Anything wrong with it is a StartError that names the cause."""
    files = ModelFiles.resolve(model, revision)
    config, spec = read_shape(model, files)
    weight_files = files.list_weights()
    tokenizer = _tokenizer(files, config)
    generation_path = files.find("generation_config.json")
    generation = _read_json(generation_path) if generation_path else {}
    eos_ids = _ids(config.eos_token_id) | _ids(generation.get("eos_token_id")) | _ids(tokenizer.eos_token_id)
    checkpoint = Checkpoint(
        name=model,
        revision=files.revision,
        folder=files.folder,
        weight_files=weight_files,
        family=config.model_type,
        spec=spec,
        eos_ids=frozenset(token_id for token_id in eos_ids if 0 <= token_id < spec.vocab_size),
        sampling_defaults={key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None},
        tokenizer_json=tokenizer.backend_tokenizer.to_str(),
    )
    return checkpoint, tokenizer


def read_shape(model: str, files: ModelFiles) -> tuple[Any, ModelSpec]:
    """Transformers' config and our spec, from config.json alone."""
    path = files.require("config.json")
    family = _family(model, _read_json(path))
    try:
        config = AutoConfig.from_pretrained(path.parent)
        return config, _spec(model, config, family)
    except StartError:
        raise
    except Exception as error:  # transformers' validators share no base class
        raise StartError(f"the config of {model} is not valid: {error}") from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise StartError(f"{path} is not a JSON object: {error}") from error


def _ids(value: int | list[int] | None) -> set[int]:
    return {value} if isinstance(value, int) else set(value or ())


def _unsupported(model: str, what: str, supported: str) -> StartError:
    return StartError(f"{model} has {what}, which kvbaton does not implement; it supports {supported}")


def _family(model: str, settings: dict[str, Any]) -> Family:
    """Judged from the raw config, since transformers would offer to run a stranger's code for an unknown type."""
    family = FAMILIES.get(str(settings.get("model_type")))
    if family is None:
        raise _unsupported(model, f"the model type {settings.get('model_type')!r}", ", ".join(FAMILIES))
    if family.architecture not in (architectures := settings.get("architectures") or [family.architecture]):
        raise _unsupported(model, f"the architecture {architectures[0]}", family.architecture)
    if quantization := settings.get("quantization_config") or settings.get("quantization"):
        method = quantization.get("quant_method", "unnamed") if isinstance(quantization, dict) else quantization
        raise _unsupported(model, f"quantized weights ({method})", "bfloat16, float16 and float32 weights")
    return family


def _spec(model: str, config: Any, family: Family) -> ModelSpec:
    if config.hidden_act not in ("silu", "swish"):
        raise _unsupported(model, f"the activation {config.hidden_act!r}", "silu")
    num_heads, num_kv_heads = config.num_attention_heads, config.num_key_value_heads
    if num_heads % num_kv_heads:
        raise _unsupported(model, f"{num_heads} heads over {num_kv_heads} KV heads", "equal groups of heads")
    head_dim = config.head_dim = getattr(config, "head_dim", None) or config.hidden_size // num_heads
    frequencies, scale = _rope(model, config)
    rope, max_positions = config.rope_parameters, config.max_position_embeddings
    if rope["rope_type"] == "yarn" and rope.get("factor"):  # Qwen's configs add YaRN and leave the old limit
        max_positions = max(max_positions, int(rope["factor"] * rope["original_max_position_embeddings"]))
    return ModelSpec(
        vocab_size=config.vocab_size,
        max_positions=max_positions,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        windows=_windows(model, config, family),
        norm_eps=config.rms_norm_eps,
        rope_frequencies=tuple(frequencies.tolist()),
        rope_scale=float(scale),
        qk_norm=family.qk_norm,
        biased=family.biased(config),
        tied_head=config.tie_word_embeddings,
        dtype=str(config.dtype or "float32").removeprefix("torch."),
    )


def _rope(model: str, config: Any) -> tuple[torch.Tensor, float]:
    rope = config.rope_parameters
    if (kind := rope.get("rope_type")) not in _ROPE_TYPES:
        raise _unsupported(model, f"the rope type {kind!r}", ", ".join(_ROPE_TYPES))
    if rope.get("partial_rotary_factor", 1) not in (1, None) or config.head_dim % 2:
        raise _unsupported(model, "a partial rotary embedding", "rotating the whole head")
    if kind == "default":
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, config.head_dim, 2).float() / config.head_dim), 1.0
    return ROPE_INIT_FUNCTIONS[kind](config)


def _windows(model: str, config: Any, family: Family) -> tuple[int | None, ...]:
    windows = {"full_attention": None, "sliding_attention": getattr(config, "sliding_window", None)}
    kinds = family.layer_types(config)
    if unknown := [kind for kind in kinds if kind not in windows]:
        raise _unsupported(model, f"layers of type {unknown[0]!r}", " and ".join(windows))
    return tuple(windows[kind] for kind in kinds)


def _tokenizer(files: ModelFiles, config: Any) -> PreTrainedTokenizerFast:
    try:
        tokenizer = AutoTokenizer.from_pretrained(files.fetch_tokenizer(), config=config, trust_remote_code=False)
    except StartError:
        raise
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise StartError(f"the tokenizer of {files.name} cannot be loaded: {error}") from error
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        raise _unsupported(files.name, f"a {type(tokenizer).__name__}", "tokenizers that have a tokenizer.json")
    return tokenizer
