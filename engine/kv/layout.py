"""How many bytes KV takes. A block holds the keys and values of a shard's layers for `block_size` tokens."""

from dataclasses import dataclass
from functools import cached_property

from ..errors import StartError
from ..model.shard import Shard

DTYPE_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4}
CODE_BITS = {"fp8": 8, "int8": 8, "int4": 4, "int2": 2}
SCALE_BYTES = 2  # each quantized key and value has one bfloat16 scale


@dataclass(frozen=True)
class KvLayout:
    """One rank's blocks. The order of the numbers inside a block is the backend's business.

    The shard's layers may differ in anything but the number and the size of their KV heads.
    """

    shard: Shard
    dtype: str
    block_size: int
    kv_dtype: str = "auto"  # a key of CODE_BITS, or "auto" for KV in `dtype`

    def __post_init__(self) -> None:
        if self.quantized and self.head_dim % 16:
            raise StartError(
                f"kv.dtype is {self.kv_dtype}, which needs a head_dim that is a multiple of 16, and this model's is "
                f"{self.head_dim}: set kv.dtype to auto"
            )

    @property
    def quantized(self) -> bool:
        return self.kv_dtype != "auto"

    @property
    def num_layers(self) -> int:
        return len(self.shard.layers)

    @property
    def num_kv_heads(self) -> int:
        return len(self.shard.kv_heads)

    @cached_property
    def head_dim(self) -> int:
        (head_dim,) = {layer.attention.head_dim for layer in self.shard.layer_specs}
        return head_dim

    @property
    def vector_bytes(self) -> int:
        """The bytes of one head's key, or value, for one token."""
        if self.quantized:
            return self.head_dim * CODE_BITS[self.kv_dtype] // 8 + SCALE_BYTES
        return self.head_dim * DTYPE_BYTES[self.dtype]

    @property
    def token_bytes(self) -> int:
        return 2 * self.num_layers * self.num_kv_heads * self.vector_bytes

    @property
    def block_bytes(self) -> int:
        return self.block_size * self.token_bytes

    def num_residual_blocks(self, dtype: str) -> int:
        """About how many blocks the residuals of one block's tokens take, between two stages of a pipeline."""
        return -(-self.shard.model.hidden_size * DTYPE_BYTES[dtype] // self.token_bytes)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.block_size)

    def blocks_in(self, num_bytes: int) -> int:
        if num_bytes < self.block_bytes:
            raise StartError(
                f"the KV pool would have {max(num_bytes, 0):,} bytes, but one block of {self.block_size} tokens takes "
                f"{self.block_bytes:,}: raise kv.memory, or run fewer workers on this device"
            )
        return num_bytes // self.block_bytes
