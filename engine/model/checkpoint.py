"""Opens a checkpoint in a front end: pins its revision, reads its config and tokenizer, and refuses what cannot run.

Only this module and the families import transformers. It downloads no weights.
"""

import json
import logging
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast

from ..errors import StartError
from .families.registry import FAMILIES, Family
from .families.unsupported import UnsupportedError
from .files import ModelFiles
from .schemes.config import with_scheme
from .spec import Checkpoint, ModelSpec

log = logging.getLogger("kvbaton")

_SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def open_checkpoint(model: str, revision: str | None = None) -> tuple[Checkpoint, PreTrainedTokenizerFast]:
    """`model` is a folder or a hub id. Anything wrong with the checkpoint is a StartError that names the cause."""
    files = ModelFiles.resolve(model, revision)
    config, spec = read_config(files)
    weight_files = files.list_weights()
    tokenizer = _load_tokenizer(files, config)
    generation_path = files.find("generation_config.json")
    generation = _read_json(generation_path) if generation_path else {}
    eos_ids = _id_set(generation.get("eos_token_id"))
    for source in (config, config.get_text_config(), tokenizer):
        eos_ids |= _id_set(getattr(source, "eos_token_id", None))
    checkpoint = Checkpoint(
        name=model,
        revision=files.revision,
        folder=files.folder,
        weight_files=weight_files,
        family=config.model_type,
        spec=spec,
        eos_ids=frozenset(token_id for token_id in eos_ids if 0 <= token_id < spec.vocab_size),
        sampling_defaults=_sampling_defaults(generation),
        tokenizer_json=tokenizer.backend_tokenizer.to_str(),
    )
    if files.unchecked:
        log.warning(
            "the hub cannot be reached, so %s starts without these files, which are not cached but may exist: %s",
            model,
            ", ".join(files.unchecked),
        )
    return checkpoint, tokenizer


def read_config(files: ModelFiles) -> tuple[Any, ModelSpec]:
    """Transformers' config and our spec, from config.json alone."""
    path = files.require("config.json")
    settings = _read_json(path)
    try:
        family = _find_family(settings)
        config = AutoConfig.from_pretrained(path.parent)
        return config, with_scheme(family.read_spec(config), settings)
    except UnsupportedError as error:
        raise StartError(f"{files.name} {error}") from None
    except Exception as error:  # transformers' validators share no base class
        raise StartError(f"the config of {files.name} is not valid: {error}") from error


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise StartError(f"{path} is not a JSON object: {error}") from error


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, float]:
    defaults = {key: generation[key] for key in _SAMPLING_KEYS if generation.get(key) is not None}
    if generation.get("do_sample") is False:  # transformers is then greedy, whatever the file's temperature
        defaults["temperature"] = 0.0
    return defaults


def _id_set(token_ids: int | list[int] | None) -> set[int]:
    if isinstance(token_ids, int):
        return {token_ids}
    return set(token_ids or ())


def _find_family(settings: dict[str, Any]) -> Family:
    """Judges by the raw config, since transformers would offer to run a stranger's code for an unknown type."""
    model_type = settings.get("model_type")
    family = FAMILIES.get(str(model_type))
    if family is None:
        raise UnsupportedError(f"the model type {model_type!r}", ", ".join(FAMILIES))
    architectures = settings.get("architectures")
    has_own_code = "AutoModelForCausalLM" in (settings.get("auto_map") or {})
    if architectures and not any(_is_stock(name, family, has_own_code) for name in architectures):
        raise UnsupportedError(f"the architecture {architectures[0]}", family.architecture)
    return family


def _is_stock(architecture: str, family: Family, has_own_code: bool) -> bool:
    """Whether the name is that of transformers' own class, perhaps respelt, as in LLaMA or by a wrapper such as FSDP.

    Transformers goes by `model_type` alone, so a fine-tune may even bear the name of the family that it came from.
    """
    if architecture == family.architecture:
        return True
    stock_names = tuple(known.architecture.lower() for known in FAMILIES.values())
    return architecture.lower().endswith(stock_names) and not has_own_code


def _load_tokenizer(files: ModelFiles, config: Any) -> PreTrainedTokenizerFast:
    try:
        tokenizer = AutoTokenizer.from_pretrained(files.fetch_tokenizer(), config=config, trust_remote_code=False)
    except StartError:
        raise
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise StartError(f"the tokenizer of {files.name} cannot be loaded: {error}") from error
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        problem = UnsupportedError(f"a {type(tokenizer).__name__}", "tokenizers that have a tokenizer.json")
        raise StartError(f"{files.name} {problem}")
    return tokenizer
