"""compressed-tensors, which quantizes, packs and dequantizes, and writes the config as well."""

import json
import tempfile
from pathlib import Path

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams


def write(matrices, preset, attention=None, storage=None, ordered=False, **changes):
    """`attention` is another preset, for its projections. `changes` are to the settings of `preset`'s weights."""
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = QuantizationArgs(**scheme.weights.model_dump() | changes)
    groups = {"usual": scheme}
    if attention:
        groups = {"attention": preset_name_to_scheme(attention, ["re:.*self_attn.*_proj"])} | groups
    model = _model_of(matrices)
    apply_quantization_config(model, QuantizationConfig(config_groups=groups), show_progress=False)
    linears = {name: model.get_submodule(name.removesuffix(".weight")) for name in matrices}
    for linear in linears.values():
        _observe(linear)

    compressor = ModelCompressor.from_pretrained_model(model, storage)
    compressor.compress_model(model)
    stored = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    settings = _written_settings(compressor)

    for linear in linears.values():
        if linear.weight_scale.is_floating_point():  # or the products are rounded to bfloat16
            linear.weight_scale.data = linear.weight_scale.float()
    compressor.decompress_model(model)
    dequantized = {name: linear.weight.float() for name, linear in linears.items()}
    if ordered:
        _reorder(stored, dequantized, settings)
    return stored, dequantized, settings


def _model_of(matrices):
    """A linear module for each, under the name that it has in the checkpoint."""
    model = torch.nn.Module()
    for name, weight in matrices.items():
        *path, last, _ = name.split(".")
        parent = model
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, torch.nn.Module())
            parent = getattr(parent, step)
        linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, dtype=weight.dtype)
        linear.weight.copy_(weight)
        parent.add_module(last, linear)
    return model


def _observe(linear):
    """Sets each scale from the range of its weights. The library leaves that to its callers."""
    args = linear.quantization_scheme.weights
    num_outputs, num_inputs = linear.weight.shape
    tile = args.block_structure or (num_outputs if args.strategy == "tensor" else 1, args.group_size or num_inputs)

    def largest(weight):
        found = torch.nn.functional.max_pool2d(weight[None], tuple(tile), ceil_mode=True)
        return found.reshape(linear.weight_scale.shape)

    scales, zeros = calculate_qparams(-largest(-linear.weight), largest(linear.weight), args)
    linear.weight_scale.copy_(scales)
    linear.weight_zero_point.copy_(zeros)


def _written_settings(compressor):
    with tempfile.TemporaryDirectory() as folder:
        compressor.update_config(folder)
        return json.loads((Path(folder) / "config.json").read_text())["quantization_config"]


def _reorder(stored, dequantized, settings):
    """The library no longer writes `weight_g_idx`. So this shuffles the inputs of what it wrote and of what it read."""
    (group,) = settings["config_groups"].values()
    group["weights"]["actorder"] = "group"
    for name, weight in dequantized.items():
        order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(0))
        codes = unpack_from_int32(stored[f"{name}_packed"], 4, weight.shape)
        stored[f"{name}_packed"] = pack_to_int32(codes[:, order], 4)
        stored[f"{name}_g_idx"] = (order // group["weights"]["group_size"]).int()
        dequantized[name] = weight[:, order]
