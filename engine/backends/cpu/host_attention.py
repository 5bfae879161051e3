"""A GPU worker's attention over the blocks that lie in host memory, on the native kernels. They are read in place."""

import numpy as np
import torch
from torch import Tensor

from ...kv.layout import KvLayout
from ...model.spec import AttentionSpec
from ..batch import Indices
from ..overflow import Overflow
from ..views import kv_view
from . import _native
from .ops import AttentionShape, Kind, KvLayer, pack_op


class HostAttention:
    """For an overflow of bfloat16, laid out as views.py says."""

    def __init__(self, layout: KvLayout, overflow: Overflow, num_threads: int) -> None:
        self._layout = layout
        self._blocks = overflow.blocks
        self._engine = _native.create(next(iter(_native.paths())), num_threads)
        self._rope = _native.add_rope(self._engine, b"", 1.0)  # the keys are rotated already
        _native.attach(self._engine, self._blocks.data_ptr(), 0, self._blocks.shape[1], layout.block_size)

    def attend(self, layer: int, spec: AttentionSpec, query: Tensor, blocks: Indices) -> tuple[Tensor, Tensor]:
        """One token's [heads, dim] over those full blocks, which are counted from the overflow's first.

        Returns the results, and the logarithm in base 2 of each head's total weight. All three are float32.
        """
        kv = kv_view(self._blocks, self._layout, layer)
        _, value_stride, token_stride, head_stride, _ = kv.stride()
        strides = (token_stride, head_stride, 0 if spec.latent else value_stride)
        _native.attach_overflow(self._engine, self._blocks.data_ptr(), len(self._blocks), -1, *strides)

        num_keys = len(blocks) * self._layout.block_size
        zero, last, row_starts = (np.array(values, np.int32).data for values in ([0], [num_keys - 1], [0, 1]))
        _native.prepare(self._engine, zero, last, row_starts, blocks.data, zero, b"", b"", 1)

        shape = AttentionShape(
            num_heads=spec.num_heads,
            num_kv_heads=spec.num_kv_heads,
            head_dim=spec.head_dim,
            rope=self._rope,
            window=num_keys,
            latent_width=spec.latent.width if spec.latent else 0,
            score_divisor=spec.score_divisor,
        )
        kv_layer = KvLayer(shape, offset=kv.data_ptr() - self._blocks.data_ptr())
        attended = torch.empty(spec.num_heads, spec.value_dim)
        log_totals = torch.empty(spec.num_heads)
        op = pack_op(Kind.ATTEND, query.view(1, -1), attended.view(1, -1), layer=kv_layer, log_totals=log_totals)
        _native.run(self._engine, op, 1)
        return attended, log_totals
