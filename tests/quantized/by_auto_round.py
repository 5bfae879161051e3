"""AWQ and GPTQ, which auto-round rounds, packs and dequantizes."""

import re
import zlib

import torch
from auto_round.data_type.int import quant_tensor_asym, quant_tensor_sym
from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp
from transformers import AwqConfig

_GPTQ_LAYERS = {"gptq": qlinear_torch_zp.QuantLinear, "gptq_v2": qlinear_torch.QuantLinear}


def write_awq(matrices, group_size=32):
    stored, dequantized = {}, {}
    for name, weight in matrices.items():
        scales, zeros = _round(weight, 4, group_size, sym=False)
        layer = WQLinear_GEMM.from_linear(_linear(weight), 4, group_size, scales=scales.T, zeros=zeros.T, device="cpu")
        stored |= layer.state_dict(prefix=name.removesuffix("weight"))
        dequantized[name] = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group_size).T
    return stored, dequantized, AwqConfig(group_size=group_size).to_dict()


def write_gptq(
    matrices,
    version="gptq",
    bits=4,
    group_size=64,
    sym=False,
    desc_act=False,
    dynamic=None,
    has_g_idx=True,
    zero_biases=False,
):
    stored, dequantized = {}, {}
    for name, weight in matrices.items():
        own = {"bits": bits, "group_size": group_size}
        for pattern, exception in (dynamic or {}).items():
            if re.match(pattern.removeprefix("+:"), name):
                own |= exception
        num_outputs, num_inputs = weight.shape
        layer = _GPTQ_LAYERS[version](
            **own, infeatures=num_inputs, outfeatures=num_outputs, bias=zero_biases, g_idx=has_g_idx
        )
        layer.device = "cpu"
        layer.pack(_linear(weight), *_round(weight, **own, sym=sym), device="cpu")
        if desc_act:
            layer.g_idx = layer.g_idx[_activation_order(name, num_inputs)]
        stored |= layer.state_dict(prefix=name.removesuffix("weight"))
        dequantized[name] = _dequantized_gptq(layer)
    settings = {"bits": bits, "group_size": group_size, "sym": sym, "desc_act": desc_act, "dynamic": dynamic}
    return stored, dequantized, settings | {"quant_method": "gptq", "checkpoint_format": version}


def _dequantized_gptq(layer):
    """By the layer's forward pass, 32 outputs at a time: given a `g_idx`, it fails with more outputs than inputs."""
    pieces = []
    num_pieces = layer.outfeatures // 32
    for index in range(num_pieces):
        piece = type(layer)(layer.bits, layer.group_size, layer.infeatures, 32, bias=False)
        piece.qweight = layer.qweight.chunk(num_pieces, dim=1)[index]
        piece.qzeros = layer.qzeros.chunk(num_pieces, dim=1)[index]
        piece.scales = layer.scales.float().chunk(num_pieces, dim=1)[index]
        if hasattr(layer, "g_idx"):
            piece.g_idx = layer.g_idx
        pieces.append(piece(torch.eye(layer.infeatures)).T)
    return torch.cat(pieces)


def _round(weight, bits, group_size, sym):
    """The scales and zero points, as [outputs, groups]. A symmetric zero point is one number."""
    _, scales, zeros = (quant_tensor_sym if sym else quant_tensor_asym)(weight.float(), bits, group_size)
    return scales.reshape(len(weight), -1), int(zeros) if sym else zeros.reshape(len(weight), -1)


def _linear(weight):
    linear = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    linear.weight.copy_(weight)
    return linear


def _activation_order(name, num_inputs):
    """Projections of one input have one order, as GPTQ finds it from the input alone."""
    seed = zlib.crc32(re.sub("[qkv]_proj|gate_proj|up_proj", "", name).encode())
    return torch.randperm(num_inputs, generator=torch.Generator().manual_seed(seed))
