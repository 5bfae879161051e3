"""Block keys: a chain of SHA-256 hashes, so that a key names a block's tokens and everything before them.

The chain starts from the cluster's key root, the request's salt and its adapter. Keys are the same in every process,
and disk caches are found by them, so their encoding never changes.

KV that sparse attention has touched is marked with the setting and with where that began, so it serves only the same
request again, or its forks.
"""

import hashlib
import struct
from collections.abc import Sequence
from typing import NewType

from ..request import Request
from . import sparse

BlockKey = NewType("BlockKey", bytes)

_FORMAT = b"kvbaton block key 1"


def num_blocks_for(num_tokens: int, block_size: int) -> int:
    return -(-num_tokens // block_size)


def _hash_block(parent: bytes, tokens: Sequence[int]) -> BlockKey:
    encoded = struct.pack(f"<I{len(tokens)}I", len(tokens), *tokens)
    return BlockKey(hashlib.sha256(parent + encoded).digest())


def group_key(key: BlockKey, group: int) -> BlockKey:
    """The key of the block that a group of layers has for the same tokens. The first group's is `key` itself."""
    if not group:
        return key
    return BlockKey(key[:-2] + (int.from_bytes(key[-2:]) ^ group).to_bytes(2))


class KeyChain:
    """The keys of one growing list of tokens. Each full block is hashed once."""

    def __init__(self, root: bytes, salt: str, block_size: int, adapter: str | None = None) -> None:
        parts = [_FORMAT, root, salt.encode(errors="surrogatepass")]
        if adapter is not None:
            parts.append(adapter.encode())
        self._root = hashlib.sha256(b"".join(struct.pack("<Q", len(part)) + part for part in parts)).digest()
        self.block_size = block_size
        self._keys: list[BlockKey] = []
        self.lossy_from: int | None = None  # the first position whose KV is not exact
        self._lossy_mark = b""

    def mark_lossy(self, position: int, mark: bytes) -> None:
        """Set apart the keys of the blocks that have a token at that position or later. Call it before any is made."""
        self.lossy_from = position
        self._lossy_mark = mark

    def begin_with(self, keys: Sequence[BlockKey]) -> None:
        """Take the keys of the first blocks from an equal chain."""
        self._keys = list(keys)

    def full(self, tokens: Sequence[int]) -> list[BlockKey]:
        """The keys of the full blocks. The list is the chain's own: read it, do not change it."""
        size = self.block_size
        for index in range(len(self._keys), len(tokens) // size):
            self._keys.append(self._hash(tokens, index, (index + 1) * size))
        return self._keys

    def with_tail(self, tokens: Sequence[int]) -> list[BlockKey]:
        """The keys of the full blocks and of the tail. A key includes its token count, so a tail's matches no other."""
        keys = list(self.full(tokens))
        if len(tokens) % self.block_size:
            keys.append(self._hash(tokens, len(keys), len(tokens)))
        return keys

    def prefix(self, tokens: Sequence[int], end: int) -> BlockKey:
        """The last key of `with_tail(tokens[:end])`."""
        return self._ending_at(tokens, end, b"")

    def fork(self, tokens: Sequence[int], end: int) -> BlockKey:
        """The key under which forks find the block in which `tokens[:end]` ends.

        A tail may still be growing, so its key is not the one of `with_tail`, which another worker could fetch.
        """
        return self._ending_at(tokens, end, b"fork")

    def _ending_at(self, tokens: Sequence[int], end: int, tail_mark: bytes) -> BlockKey:
        keys = self.full(tokens)
        index, num_tail_tokens = divmod(end, self.block_size)
        if not num_tail_tokens:
            return keys[index - 1]
        return self._hash(tokens, index, end, tail_mark)

    def _hash(self, tokens: Sequence[int], index: int, end: int, tail_mark: bytes = b"") -> BlockKey:
        parent = self._keys[index - 1] if index else self._root
        if self.lossy_from is not None and end > self.lossy_from:
            parent = self._lossy_mark + parent
        return _hash_block(tail_mark + parent, tokens[index * self.block_size : end])


class KeyChains:
    """Makes the chain of each request's blocks. The router and the workers both come here, so their keys agree."""

    def __init__(self, root: bytes, block_size: int, sparse_tokens: int | None) -> None:
        self._root = root
        self._block_size = block_size
        self._sparse_tokens = sparse_tokens
        self._last_fork: tuple[Request, list[BlockKey]] | None = None  # with its prompt's keys, for its siblings

    def of(self, request: Request) -> KeyChain:
        chain = KeyChain(self._root, request.cache_salt, self._block_size, request.adapter)
        if self._sparse_tokens is not None:
            position = sparse.first_sparse_position(len(request.prompt), self._sparse_tokens)
            chain.mark_lossy(position, struct.pack("<6s3Q", b"sparse", sparse.VERSION, self._sparse_tokens, position))
        if not request.forks:
            return chain
        if self._last_fork is not None and are_siblings(self._last_fork[0], request):
            chain.begin_with(self._last_fork[1])
        else:
            self._last_fork = (request, list(chain.full(request.prompt)))
        return chain


def are_siblings(one: Request, other: Request) -> bool:
    """Whether their prompts have the same keys."""
    return (one.prompt, one.cache_salt, one.adapter) == (other.prompt, other.cache_salt, other.adapter)
