"""Random models for the checks, written as checkpoints and loaded as a worker loads any other."""

from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import AutoConfig

from ..engine import host
from ..engine.config import Config
from ..engine.model.checkpoint import open_checkpoint, read_config
from ..engine.model.files import ModelFiles
from ..engine.model.spec import Checkpoint
from ..engine.model.tensors import TensorSpec
from ..engine.placement import Placement
from ..engine.runtime.load import load_runner
from ..engine.runtime.runner import ModelRunner

Device = Literal["cpu", "cuda"]


def write_llama(folder: Path, hidden_size: int, num_layers: int) -> Checkpoint:
    """With the heads and the proportions of Llama-3-8B, and a small vocabulary."""
    num_heads = hidden_size // 128
    AutoConfig.for_model(
        "llama",
        vocab_size=512,
        hidden_size=hidden_size,
        intermediate_size=hidden_size * 7 // 2,
        num_hidden_layers=num_layers,
        num_attention_heads=num_heads,
        num_key_value_heads=max(num_heads // 4, 1),
        max_position_embeddings=4096,
        dtype="bfloat16",
    ).save_pretrained(folder)
    Tokenizer(BPE({chr(code): code for code in range(128)}, merges=[])).save(str(folder / "tokenizer.json"))
    _, spec = read_config(ModelFiles.resolve(str(folder), None))
    generator = torch.Generator().manual_seed(0)
    tensors = [tensor for table in (spec.tensors.outer, *spec.tensors.layers) for tensor in table.values()]
    save_file({tensor.name: _random(tensor, generator) for tensor in tensors}, folder / "model.safetensors")
    checkpoint, _ = open_checkpoint(str(folder))
    return checkpoint


def load(checkpoint: Checkpoint, device: Device, vector_path: str | None, **settings: Any) -> ModelRunner:
    """On a CPU, no `vector_path` means the reference backend."""
    kv = {"memory": "64MiB"} | settings.pop("kv", {})
    config = Config(model=checkpoint.name, max_batch=1, kv=kv, **settings)
    placement = Placement(device, host.num_cores(), 1.0, vector_path)
    return load_runner(checkpoint, config, placement, partial(torch.zeros, dtype=torch.uint8, device=device))


def _random(tensor: TensorSpec, generator: torch.Generator) -> torch.Tensor:
    """Each product keeps the size of its input, so attention has a part in the answer."""
    noise = torch.randn(tensor.stored_shape, generator=generator)
    is_norm = noise.dim() == 1
    return (1 + 0.2 * noise if is_norm else noise / noise.shape[-1] ** 0.5).bfloat16()
