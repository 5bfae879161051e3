"""Holds the GPU's kernels to the reference backend at start-up: on the user's card, with the model's own weights.

Whole answers would not do, as rounding grows from layer to layer and turns the choice of an expert. So each operation
is given the same inputs and the same KV on both backends, and only its own result is compared.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from ..backends.base import Backend, Weight
from ..backends.batch import Batch
from ..backends.codec import Codec
from ..backends.reference import ReferenceBackend
from ..backends.views import states_view
from ..kv.keys import num_blocks_for
from ..kv.layout import KvLayout
from ..model.decoder import Decoder
from ..step import BlockId, Row, SequenceId

if TYPE_CHECKING:  # it needs Triton
    from ..backends.cuda.backend import CudaBackend

PROMPT_TOKENS = 150  # enough for large tiles, and for a decoding row's keys to be split
_TOLERANCE = 0.06  # twice what rounding activations to FP8 costs
_LOOSE_TOLERANCE = 0.2  # where rounding turns a code of quantized KV, or has a whole model in which to grow

_ID_STRIDE = 997
_WRITE_KV = ("rotate_and_append", "append_latent")
_KERNELS = ("norm", "linear", "gated_linear", "linear_by_head", "multiply", "mix_experts", "rotate", "attend", "recur")


def wrong_operations(decoder: Decoder[Any, Any, Any], layout: KvLayout, codec: Codec | None) -> dict[str, float]:
    """Each operation that disagrees, with its error. The backend is left attached to a pool that is of no more use."""
    batches = _trial_batches(layout, min(PROMPT_TOKENS, layout.shard.model.max_positions - 1))
    lockstep = _Lockstep(decoder.backend, layout, codec, batches[0].rows[0].blocks)
    for batch in batches:
        lockstep.run(decoder, batch)
    return lockstep.wrong


def replays_agree(decoder: Decoder[Any, Any, Any], layout: KvLayout, num_prompt_tokens: int) -> bool:
    """Whether steps give the same from graphs as kernel by kernel. It overwrites the pool's first blocks."""
    batches = _trial_batches(layout, num_prompt_tokens)
    backend = cast("CudaBackend", decoder.backend)
    replayed = torch.cat([backend.run(decoder.forward, batch).clone() for batch in batches])
    launched = torch.cat([backend.run(decoder.forward, batch, from_graph=False) for batch in batches])
    return _relative_error(replayed, launched) <= _LOOSE_TOLERANCE


def _trial_batches(layout: KvLayout, num_prompt_tokens: int) -> list[Batch]:
    """A prompt and the token after it, in the pool's first blocks."""
    num_blocks = num_blocks_for(num_prompt_tokens + 1, layout.block_size)
    table = tuple(map(BlockId, range(layout.num_state_blocks + layout.num_groups * num_blocks)))
    vocab_size = layout.shard.model.vocab_size
    *prompt, last = ((1 + position) * _ID_STRIDE % vocab_size for position in range(num_prompt_tokens + 1))
    rows = [Row(SequenceId(-1), 0, tuple(prompt), table), Row(SequenceId(-1), len(prompt), (last,), table)]
    return [
        Batch.of([row], layout.block_size, layout.num_groups, layout.num_state_blocks) for row in rows if row.token_ids
    ]


def _relative_error(found: Tensor, expected: Tensor) -> float:
    """The mean over rows, as a few tokens are far larger than the rest. It is infinite if only `found` has a NaN."""
    found, expected = found.float().flatten(1), expected.float().flatten(1)
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    return float(errors[expected.isfinite().all(dim=1)].nan_to_num(torch.inf).sum()) / len(errors)


class _Lockstep:
    """Takes a backend's place in a layer. It returns that backend's results, having compared them.

    A difference never ends the pass, since a group's other ranks are waiting for this one's sums.
    """

    def __init__(
        self, tested: Backend[Any, Any, Any], layout: KvLayout, codec: Codec | None, table: tuple[BlockId, ...]
    ) -> None:
        self.wrong: dict[str, float] = {}
        self._tested = tested
        self._reference = ReferenceBackend(layout, tested.device, group=None)
        self._layout = layout
        self._table = table
        self._pool = torch.zeros(len(table), layout.block_bytes, dtype=torch.uint8, device=tested.device)
        self._reference_pool = self._pool.clone()
        self._step = self._reference_step = object()
        tested.attach(self._pool, codec)
        self._reference.attach(self._reference_pool, codec)

    def run(self, decoder: Decoder[Any, Any, Any], batch: Batch) -> None:
        def forward(reference_step: object, step: object) -> Tensor:
            self._reference_step, self._step = reference_step, step
            result: Tensor = decoder.forward_each_kind(self, step)  # type: ignore[arg-type]
            return result

        self._reference.run(lambda reference_step: self._tested.run(partial(forward, reference_step), batch), batch)

    def add_linear(self, residual: Tensor, x: Tensor, matrix: Weight) -> Any:
        """In its parts, since a large residual would hide a wrong product."""
        return self._tested.add(residual, self._tested.sum_over_ranks(self._on_both("linear", x, matrix)))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._on_both, name) if name in _KERNELS + _WRITE_KV else getattr(self._tested, name)

    def _on_both(self, name: str, *arguments: Any, **options: Any) -> Any:
        self._reference_pool.copy_(self._pool)
        own_arguments = [self._reference_step if each is self._step else each for each in arguments]
        expected = getattr(self._reference, name)(*own_arguments, **options)  # first, as it overwrites no input
        found = getattr(self._tested, name)(*arguments, **options)
        if expected is not None:
            self._compare(name, found, expected)
        for written in self._written(name, arguments):
            self._compare(name, *written)
        return found

    def _written(self, name: str, arguments: tuple[Any, ...]) -> list[tuple[Tensor, Tensor]]:
        """What the operation has left in each backend's pool."""
        if name in _WRITE_KV:
            _, layer, *_ = arguments
            found, expected = (each.lookup(layer, self._table) for each in (self._tested, self._reference))
            return list(zip(found, expected, strict=True))
        if name == "recur":
            blocks = slice(self._layout.num_state_blocks)
            states, expected_states = (states_view(pool, self._layout) for pool in (self._pool, self._reference_pool))
            return [(states[blocks].reshape(1, -1), expected_states[blocks].reshape(1, -1))]
        return []

    def _compare(self, name: str, found: Tensor, expected: Tensor) -> None:
        meets_codes = self._layout.quantized and name in ("attend", *_WRITE_KV)
        error = _relative_error(found, expected)
        if error > (_LOOSE_TOLERANCE if meets_codes else _TOLERANCE):
            self.wrong.setdefault(name, error)
