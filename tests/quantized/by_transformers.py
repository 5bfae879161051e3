"""FP8 and MXFP4, as transformers defines them. It shares each with compressed-tensors: one writes, the other reads."""

from types import SimpleNamespace

import torch
from compressed_tensors.entrypoints.convert import FP8BlockDequantizer
from transformers import FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from . import by_compressed_tensors


def write_fp8(matrices, **settings):
    config = FineGrainedFP8Config(**settings)
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=config))
    stored, dequantized = {}, {}
    for name, weight in matrices.items():
        num_outputs, num_inputs = weight.shape[-2:]
        block = config.weight_block_size or (num_outputs, num_inputs)
        # Transformers quantizes only whole blocks, and zeros change no block's scale.
        padded = torch.nn.functional.pad(weight, (0, -num_inputs % block[1], 0, -num_outputs % block[0]))
        stored |= quantizer.convert({name: padded})
        stored[name] = stored[name][..., :num_outputs, :num_inputs].contiguous()
        dequantized[name] = _dequantized_fp8(stored[name], stored[f"{name}_scale_inv"], block)
    return stored, dequantized, config.to_dict()


def _dequantized_fp8(codes, scales, block):
    if codes.ndim == 3:
        return torch.stack([_dequantized_fp8(*expert, block) for expert in zip(codes, scales, strict=True)])
    dequantizer = FP8BlockDequantizer(weight_block_size=block, dtype=torch.float32)
    return dequantizer.process({"module.weight": codes, "module.weight_scale_inv": scales})["module.weight"]


def write_mxfp4(matrices):
    """Of gpt-oss, whose 16-bit experts are [experts, inputs, outputs]."""
    stored, dequantized = {}, {}
    for name, weight in matrices.items():
        num_experts, _, num_outputs = weight.shape
        packed, _, _ = by_compressed_tensors.write({"module.weight": weight.mT.flatten(0, 1)}, "MXFP4A16")
        blocks = packed["module.weight_packed"].reshape(num_experts, num_outputs, -1, 16)
        scales = packed["module.weight_scale"].reshape(num_experts, num_outputs, -1)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        dequantized[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return stored, dequantized, Mxfp4Config().to_dict()
