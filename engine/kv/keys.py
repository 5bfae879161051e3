"""Block keys: a chain of SHA-256 hashes, so that a key names a block's tokens and everything before them.

The chain is rooted in the runner's fingerprint and the request's salt. Keys are the same in every process.
"""

import hashlib
import struct
from collections.abc import Sequence
from typing import NewType

BlockKey = NewType("BlockKey", bytes)

_FORMAT = b"kvbaton block key 1"


def num_blocks_for(num_tokens: int, block_size: int) -> int:
    return -(-num_tokens // block_size)


def _link(parent: bytes, tokens: Sequence[int]) -> BlockKey:
    return BlockKey(hashlib.sha256(parent + struct.pack(f"<I{len(tokens)}I", len(tokens), *tokens)).digest())


class KeyChain:
    """The keys of one growing list of tokens. Each full block is hashed once."""

    def __init__(self, fingerprint: bytes, salt: str, block_size: int) -> None:
        parts = (_FORMAT, fingerprint, salt.encode(errors="surrogatepass"))
        self._root = hashlib.sha256(b"".join(struct.pack("<Q", len(part)) + part for part in parts)).digest()
        self.block_size = block_size
        self._keys: list[BlockKey] = []

    def full(self, tokens: Sequence[int]) -> list[BlockKey]:
        """The keys of the full blocks. The list is the chain's own: read it, do not change it."""
        size = self.block_size
        for index in range(len(self._keys), len(tokens) // size):
            self._keys.append(_link(self._last(), tokens[index * size : (index + 1) * size]))
        return self._keys

    def whole(self, tokens: Sequence[int]) -> list[BlockKey]:
        """Those, and one for a partial last block. A key includes its token count, so that one matches no other."""
        keys = self.full(tokens)
        tail = tokens[len(keys) * self.block_size :]
        return [*keys, _link(self._last(), tail)] if tail else list(keys)

    def fork(self, tokens: Sequence[int], end: int) -> BlockKey:
        """The key under which forks find the block in which `tokens[:end]` ends.

        A partial one may still be growing, so its key is not the one of `whole`, which another worker could fetch.
        """
        keys, (index, num_tokens) = self.full(tokens), divmod(end, self.block_size)
        if not num_tokens:
            return keys[index - 1]
        return _link(b"fork" + (keys[index - 1] if index else self._root), tokens[end - num_tokens : end])

    def _last(self) -> bytes:
        return self._keys[-1] if self._keys else self._root
