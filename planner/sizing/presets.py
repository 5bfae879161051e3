"""The shapes of well-known models, for sizing without the hub. A preset lacks what only running the model needs."""

from dataclasses import replace

from ...engine.model.families.table import tensor_table
from ...engine.model.spec import (
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    LatentSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    RopeSpec,
)


def _layer(heads: int, kv_heads: int, mlp: int, experts: tuple[int, int] | None = None, dim: int = 128) -> LayerSpec:
    """`experts` is how many are chosen, and of how many. Each then has the width `mlp`."""
    attention = AttentionSpec(heads, kv_heads, dim, RopeSpec(()))
    if experts is None:
        return LayerSpec(attention, MlpSpec(mlp))
    num_chosen, num_experts = experts
    return LayerSpec(attention, mlp=None, experts=ExpertsSpec(MlpSpec(mlp), num_experts, num_chosen))


def _sliding(layer: LayerSpec, count: int, window: int, period: int) -> list[LayerSpec]:
    """The last layer of each period is a full one."""
    return [layer.with_window(window if (index + 1) % period else None) for index in range(count)]


def _hybrid(layer: LayerSpec, count: int, shared_width: int | None = None) -> list[LayerSpec]:
    """Three DeltaNets before each layer of attention."""
    full = layer.with_attention(lambda attention: replace(attention, output_gate=True))
    if shared_width:
        full = replace(full, mlp=MlpSpec(shared_width, output_gate=True))
    linear = replace(full, attention=DeltaNetSpec(16, 32, 128, 128, conv_width=4))
    return [linear, linear, linear, full] * (count // 4)


def _deepseek_v3() -> list[LayerSpec]:
    attention = AttentionSpec(128, 1, 576, RopeSpec(()), latent=LatentSpec(512, 1536, plain_dim=128, output_dim=128))
    sparse = LayerSpec(attention, MlpSpec(2048), ExpertsSpec(MlpSpec(2048), 256, 8))
    return [LayerSpec(attention, MlpSpec(18_432))] * 3 + [sparse] * 58


def _model(vocab: int, positions: int, hidden: int, layers: list[LayerSpec]) -> ModelSpec:
    return ModelSpec(vocab, positions, hidden, tuple(layers), tensor_table(vocab, hidden, layers), norm_eps=0.0)


# The Llamas have the positions of 3.1 and later. The Mistral is v0.1. A multimodal one is its text model.
PRESETS = {
    "llama-3-8b": _model(128_256, 131_072, 4096, [_layer(32, 8, 14_336)] * 32),
    "llama-3-70b": _model(128_256, 131_072, 8192, [_layer(64, 8, 28_672)] * 80),
    "qwen2.5-7b": _model(152_064, 32_768, 3584, [_layer(28, 4, 18_944)] * 28),
    "qwen2.5-72b": _model(152_064, 32_768, 8192, [_layer(64, 8, 29_568)] * 80),
    "qwen3-8b": _model(151_936, 40_960, 4096, [_layer(32, 8, 12_288)] * 36),
    "qwen3-32b": _model(151_936, 40_960, 5120, [_layer(64, 8, 25_600)] * 64),
    "qwen3-30b-a3b": _model(151_936, 40_960, 2048, [_layer(32, 4, 768, experts=(8, 128))] * 48),
    "qwen3-235b-a22b": _model(151_936, 40_960, 4096, [_layer(64, 4, 1536, experts=(8, 128))] * 94),
    "qwen3-next-80b-a3b": _model(
        151_936, 262_144, 2048, _hybrid(_layer(16, 2, 512, experts=(10, 512), dim=256), count=48, shared_width=512)
    ),
    "qwen3.5-9b": _model(248_320, 262_144, 4096, _hybrid(_layer(16, 4, 12_288, dim=256), count=32)),
    "qwen3.5-35b-a3b": _model(
        248_320, 262_144, 2048, _hybrid(_layer(16, 2, 512, experts=(8, 256), dim=256), count=40, shared_width=512)
    ),
    "deepseek-v3": _model(129_280, 163_840, 7168, _deepseek_v3()),
    "mistral-7b": _model(32_000, 32_768, 4096, [_layer(32, 8, 14_336).with_window(4096)] * 32),
    "mixtral-8x7b": _model(32_000, 32_768, 4096, [_layer(32, 8, 14_336, experts=(2, 8))] * 32),
    "phi-4": _model(100_352, 16_384, 5120, [_layer(40, 10, 17_920)] * 40),
    "gemma-3-27b": replace(
        _model(262_208, 131_072, 5376, _sliding(_layer(32, 16, 21_504), count=62, window=1024, period=6)),
        tied_head=True,
    ),
    "gpt-oss-20b": _model(
        201_088, 131_072, 2880, _sliding(_layer(64, 8, 2880, experts=(4, 32), dim=64), count=24, window=128, period=2)
    ),
    "gpt-oss-120b": _model(
        201_088, 131_072, 2880, _sliding(_layer(64, 8, 2880, experts=(4, 128), dim=64), count=36, window=128, period=2)
    ),
}
