"""Builds a model's tensor table from its layer specs. The planner uses it too, so it loads no torch.

A tensor has the name that modules.py gives it, unless its family says where else it is `Stored`.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from ..spec import LayerSpec
from ..tensors import EMBEDDING, HEAD, Rows, TensorSpec, TensorTable
from .modules import bias_of, layer_tensors, own_input_sources
from .stored import Stored

# Old checkpoints store what the config implies, and training leaves heads that score a text and predict no token.
_IGNORED = (r".*\.rotary_emb\.", r"v_head\.", r"score\.")


def tensor_table(
    vocab_size: int,
    hidden_size: int,
    layers: Sequence[LayerSpec],
    biased: Collection[str] = (),
    stored: Mapping[str, Stored] | None = None,
    ignored: Collection[str] = (),
) -> TensorTable:
    """`biased` and `stored` go by a module's key, such as "q_proj", in the layers that have it.

    `stored` says where its weight is.
    """
    outer = {
        EMBEDDING: TensorSpec("model.embed_tokens.weight", (vocab_size, hidden_size)),
        "norm.weight": TensorSpec("model.norm.weight", (hidden_size,)),
        HEAD: TensorSpec("lm_head.weight", (vocab_size, hidden_size)),
    }
    by_layer = []
    for index, layer in enumerate(layers):
        tensors = layer_tensors(hidden_size, layer)
        for module, place in (stored or {}).items():
            if weight := tensors.get(f"{module}.weight"):
                tensors[f"{module}.weight"] = replace(weight, **place._asdict())
        for module in biased:
            if weight := tensors.get(f"{module}.weight"):
                tensors[f"{module}.bias"] = bias_of(weight)
        tensors = {key: tensor.within(f"model.layers.{index}.") for key, tensor in tensors.items()}
        if layer.own_input is not None:
            width = layer.own_input.width
            tensors |= own_input_sources(vocab_size, hidden_size, Rows(index * width, width, len(layers) * width))
        by_layer.append(tensors)
    return TensorTable(outer, tuple(by_layer), ignored=(*_IGNORED, *ignored))
